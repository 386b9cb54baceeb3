"""Cross-compiles the engine with MinGW-w64, and under Wine generates with a W4 model and its draft.

On Debian: apt install g++-mingw-w64-x86-64-posix wine wine64
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import PATCHED_FLAGS, SERVER
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import update_tree
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import Address, run_server

FORMATS = Path(__file__).resolve().parent.parent / "tests/formats"
COMPILER = "x86_64-w64-mingw32-g++-posix"
FLAGS = (
    *PATCHED_FLAGS,
    "-DCMAKE_SYSTEM_NAME=Windows",
    "-DCMAKE_SYSTEM_PROCESSOR=AMD64",
    f"-DCMAKE_CXX_COMPILER={COMPILER}",
    f"-DCMAKE_C_COMPILER={COMPILER.replace('g++', 'gcc')}",
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")),
)
REQUEST = {"prompt": list(range(10, 210)), "n_predict": 60, "temperature": 2, "seed": 1, "ignore_eos": True}


def generate(folder: Path, draft: Path | None) -> tuple[str, int]:
    """The reply, and how many of its tokens were drafted."""
    launch = Launch(
        "model", folder / "target.gguf", draft, "3", context=512, prompt_cache=folder / "prompts", engine=folder
    )
    program, *arguments = server_command(launch)
    command = ["wine", f"{program}.exe", *(f"Z:{word}" if word.startswith("/") else word for word in arguments)]
    with run_server(command, Address(), folder / "log") as server:
        events = list(server.client.stream("/v1/completions", REQUEST))
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    return text, events[-1]["timings"].get("draft_n_accepted", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("engine-work/windows"))
    parser.add_argument("--target", type=Path, default=FORMATS / "target-v1.gguf")
    parser.add_argument("--draft", type=Path, default=FORMATS / "draft-v1.gguf")
    arguments = parser.parse_args()
    if missing := [name for name in (COMPILER, "wine") if not shutil.which(name)]:
        parser.error(f"{missing[0]} is not on the PATH; see --help.")

    work = arguments.work.resolve()
    update_tree(work / "source", is_patched=True, reporter=REPORTER)
    binaries = compile_tree(work, FLAGS, [SERVER], work / "build.log", REPORTER)

    os.environ.update(WINEPREFIX=str(work / "wine"), WINEDEBUG="-all", LC_ALL="C.UTF-8")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(binaries, Path(scratch, "模型 é test")))
        shutil.copyfile(arguments.target, folder / "target.gguf")
        shutil.copyfile(arguments.draft, folder / "draft.gguf")
        (plain, _), (drafted, n_accepted) = generate(folder, None), generate(folder, folder / "draft.gguf")

    print(f"{n_accepted} tokens came from the draft; the reply is the same without it: {plain == drafted}")
    raise SystemExit(plain != drafted or not n_accepted)


if __name__ == "__main__":
    main()

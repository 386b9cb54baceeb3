"""Cross-compiles the engine for Windows, and under Wine generates with a W4 model and its draft.

It needs Wine. The compiler is the Zig that a user without one gets, or with --mingw Debian's g++-mingw-w64-x86-64-posix.
With --python, it also installs dspark in a deep folder and runs its commands. To get a Python for Windows:

    micromamba create -p winpy --platform win-64 -c conda-forge python=3.11
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import PATCHED_FLAGS, PROGRAMS
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import update_tree
from dspark.runtime.engine.toolchain import zig_flags, zig_program
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import Address, run_server

ROOT = Path(__file__).resolve().parents[2]
FORMATS = ROOT / "tests/formats"
FLAGS = (*PATCHED_FLAGS, "-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", "-DGGML_NATIVE=ON")
MINGW = "x86_64-w64-mingw32-g++-posix"
MINGW_FLAGS = (f"-DCMAKE_CXX_COMPILER={MINGW}", f"-DCMAKE_C_COMPILER={MINGW.replace('g++', 'gcc')}")
DEEP_FOLDER = Path("OneDrive - Some Organisation/Documents/machine learning/模型 é test")
REQUEST = {"prompt": list(range(10, 210)), "n_predict": 60, "temperature": 2, "seed": 1, "ignore_eos": True}
QUESTION = ("-p", "What is the capital of France?", "--temperature", "0")
LOAD_LLAMA = "import dspark; print(dspark.load_llama('demo')('The capital of France is', temperature=0)['choices'])"
NUMPY = "numpy<=2.2.1"
"""The latest calls crealf, which Debian 12's Wine lacks."""
COMMAND_SECONDS = 900
PROCESS_PRNG = """
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE * data, SIZE_T size) { return RtlGenRandom(data, (ULONG) size); }
"""


def under_wine(*words: str | Path) -> list[str]:
    program, *arguments = map(str, words)
    return ["wine", program, *(f"Z:{word}" if word.startswith("/") else word for word in arguments)]


def generate(folder: Path, draft: Path | None) -> tuple[str, int]:
    """The reply, and how many of its tokens were drafted."""
    launch = Launch(
        "model", folder / "target.gguf", draft, "3", context=512, prompt_cache=folder / "prompts", engine=folder
    )
    program, *arguments = server_command(launch)
    with run_server(under_wine(f"{program}.exe", *arguments), Address(), folder / "log") as server:
        events = list(server.client.stream("/v1/completions", REQUEST))
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    return text, events[-1]["timings"].get("draft_n_accepted", 0)


def check_engine(folder: Path, target: Path, draft: Path) -> None:
    shutil.copyfile(target, folder / "target.gguf")
    shutil.copyfile(draft, folder / "draft.gguf")
    (plain, _), (drafted, n_accepted) = generate(folder, None), generate(folder, folder / "draft.gguf")
    print(f"{n_accepted} tokens came from the draft; the reply is the same without it: {plain == drafted}")
    if plain != drafted or not n_accepted:
        raise SystemExit(1)


def complete_wine(prefix: Path) -> None:
    """Debian 12's Wine lacks the library where packages in Rust get random numbers."""
    library = prefix / "drive_c/windows/system32/bcryptprimitives.dll"
    if not library.exists():
        source = prefix / "prng.c"
        source.write_text(PROCESS_PRNG, encoding="utf-8")
        options = ("--target=x86_64-windows-gnu", "-shared", "-ladvapi32")
        subprocess.run([zig_program(REPORTER), "cc", source, *options, "-o", library], check=True)


def check_commands(python: Path, engine: Path) -> None:
    """Zig's own Windows program needs a file lock that Wine lacks, so the engine is the cross-compiled one."""
    folder = engine.parent
    environment = os.environ | {"DSPARK_ENGINE": f"Z:{engine}", "DSPARK_HOME": f"Z:{folder / 'home'}"}
    environment["DSPARK_CHATS"] = f"Z:{folder / 'chats'}"

    def expect(text: str, *words: str | Path) -> None:
        print(Path(words[0]).stem, *words[1:], flush=True)
        command = under_wine(*words)
        result = subprocess.run(
            command, cwd=folder, env=environment, input=b"", capture_output=True, timeout=COMMAND_SECONDS, check=False
        )
        if result.returncode or text.encode() not in result.stdout:
            raise SystemExit(f"Expected {text!r}, and got:\n{(result.stdout + result.stderr).decode(errors='replace')}")

    own_python, dspark = (folder / "venv/Scripts" / name for name in ("python.exe", "dspark.exe"))
    expect("", python, "-m", "venv", "venv")
    expect("", own_python, "-m", "pip", "install", "--quiet", "--no-compile", ROOT, NUMPY)
    expect(DEEP_FOLDER.name, dspark, "doctor")
    expect("Paris", dspark, "chat", "demo", *QUESTION)
    expect("", dspark, "quantize", "demo", "--type", "q8_0", "-o", "模型.gguf")
    expect("Paris", dspark, "chat", "模型.gguf", *QUESTION)
    expect("Paris", own_python, "-c", LOAD_LLAMA)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("engine-work/windows"))
    parser.add_argument("--target", type=Path, default=FORMATS / "target-v1.gguf")
    parser.add_argument("--draft", type=Path, default=FORMATS / "draft-v1.gguf")
    parser.add_argument("--mingw", action="store_true", help="compile with MinGW-w64, as the wheel is")
    parser.add_argument("--python", type=Path, help="a python.exe")
    arguments = parser.parse_args()
    if missing := [name for name in ("wine", *[MINGW] * arguments.mingw) if not shutil.which(name)]:
        parser.error(f"{missing[0]} is not on the PATH; see --help.")

    work = arguments.work.resolve() / ("mingw" if arguments.mingw else "zig")
    compiler = MINGW_FLAGS if arguments.mingw else zig_flags(REPORTER, "--target=x86_64-windows-gnu", "-mcpu=native")
    update_tree(work / "source", is_patched=True, reporter=REPORTER)
    binaries = compile_tree(work, [*FLAGS, *compiler], PROGRAMS, work / "build.log", REPORTER)

    prefix = work.with_name("wine")
    os.environ.update(WINEPREFIX=str(prefix), WINEDEBUG="-all", LC_ALL="C.UTF-8")
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        engine = Path(shutil.copytree(binaries, scratch / DEEP_FOLDER / "engine"))
        check_engine(engine, arguments.target, arguments.draft)
        if arguments.python:
            complete_wine(prefix)
            check_commands(arguments.python.resolve(), engine)


if __name__ == "__main__":
    main()

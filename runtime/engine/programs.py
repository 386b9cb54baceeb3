"""Runs the engine's llama-quantize and llama-imatrix."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from dspark.runtime.engine.build import program_path
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.cpu import default_threads
from dspark.runtime.progress import Reporter

CHUNK_TOKENS = 256
BUFFER_MIB = 256
KEPT_BYTES = 1 << 16
"""How much of the end of a program's output is kept, to say why it failed."""
COMPLAINT = re.compile(r" E |error|failed|invalid|non-finite|GGML_ASSERT", re.IGNORECASE)


class ProgramFailed(DsparkError):
    def __init__(self, name: str, code: int, output: str) -> None:
        lines = [line.strip()[-300:] for line in output.splitlines() if line.strip()]
        how = f"was killed by signal {-code}" if code < 0 else f"stopped with exit code {code}"
        super().__init__(
            "\n".join([f"{name} {how}.", *([line for line in lines if COMPLAINT.search(line)][:3] or lines[-3:])]),
            "Free some space or memory if either ran out. If the model is damaged, download or convert it again.",
        )
        self.output = output


def measure_importance(engine: Path, model: Path, text: Path, text_name: str, output: Path, reporter: Reporter) -> None:
    """Runs the model over a UTF-8 text, and writes an importance matrix."""
    threads = default_threads()
    arguments = ["--model", model.absolute(), "--file", text.absolute(), "--output-file", output.absolute()]
    options = ["--ctx-size", CHUNK_TOKENS, "--batch-size", CHUNK_TOKENS, "--threads", threads]
    options += ["--process-output", "--parse-special", "--log-colors", "off"]
    n_chunks = 0

    with reporter.task(f"Calibrating on {text_name}", 1000) as update:

        def watch(output: str) -> None:
            nonlocal n_chunks
            if found := re.search(r"computing over (\d+) chunks", output):
                n_chunks = int(found[1])
            if n_chunks and (done := re.findall(r"\[(\d+)\][^,\s]+,", output[-200:])):
                update(1000 * int(done[-1]) // n_chunks)

        try:
            _run(engine, "llama-imatrix", [*arguments, *options], watch)
        except ProgramFailed as error:
            if short := re.search(r"tokenizes to only (\d+) tokens", error.output):
                raise DsparkError(
                    f"{text_name} has {short[1]} tokens, and calibrating needs at least {2 * CHUNK_TOKENS}.",
                    "Pass a longer text: a few pages of what the model will read and write.",
                ) from error
            raise


def quantized_size(engine: Path, model: Path, file_type: str, options: Sequence[object]) -> int:
    """The bytes of the tensors that `run_quantizer` would write."""
    output = _run(engine, "llama-quantize", ["--dry-run", *options, model.absolute(), file_type], lambda output: None)
    found = re.search(r"quant size\s*=\s*([\d.]+) MiB", output)
    if not found:
        raise ProgramFailed("llama-quantize", 0, output)
    return round(float(found[1]) * 2**20)


def run_quantizer(
    engine: Path, model: Path, output: Path, file_type: str, options: Sequence[object], title: str, reporter: Reporter
) -> None:
    arguments = ["--max-buffer-size", BUFFER_MIB, *options, model.absolute(), output.absolute(), file_type]
    with reporter.task(title, 1000) as update:

        def watch(output: str) -> None:
            if started := re.findall(r"\[ *(\d+)/ *(\d+)\]", output[-2000:]):
                update(1000 * (int(started[-1][0]) - 1) // int(started[-1][1]))

        _run(engine, "llama-quantize", arguments, watch)


def _run(engine: Path, name: str, arguments: Sequence[object], watch: Callable[[str], None]) -> str:
    """Returns the end of the program's output, and shows it to `watch` whenever it grows."""
    program = program_path(engine, name)
    if not program.is_file():
        raise DsparkError(f"{engine} holds no {name}.", "Unset DSPARK_ENGINE, or delete that folder to build it again.")
    # Settings that are meant for llama-server would change the result.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    tail = b""
    with subprocess.Popen(
        [program, *map(str, arguments)],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
    ) as process:
        try:
            # Not by lines: llama-imatrix reports all its progress on one.
            while process.stdout and (more := process.stdout.read(4096)):
                tail = (tail + more)[-KEPT_BYTES:]
                watch(tail.decode(errors="replace"))
        except BaseException:
            process.kill()
            process.wait()
            raise
    if process.returncode:
        raise ProgramFailed(name, process.returncode, tail.decode(errors="replace"))
    return tail.decode(errors="replace")

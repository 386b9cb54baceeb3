"""The engine and the files that a user of stock llama.cpp would run in place of ours."""

import tempfile
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.build import build
from dspark.runtime.engine.gpu_build import build_for_gpu
from dspark.runtime.engine.programs import run_quantizer
from dspark.runtime.files import exclusive, require_space, short_hash, whole_file
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.measure.baseline import Stock, known_flags
from dspark.runtime.modelfile.draft_match import is_ordinary_draft
from dspark.runtime.modelfile.footprint import bits_per_weight
from dspark.runtime.models.resolve import LocalSource, Source
from dspark.runtime.models.store import convert_to, has_our_types, stored_gguf
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.server import arguments
from dspark.runtime.server.command import Launch

FEW_BITS = 7
"""A target with fewer bits per weight goes with a Q4_0 draft, and others with a Q8_0 one."""


def prepare_stock(launch: Launch, reporter: Reporter) -> Stock:
    """Builds stock's engine and makes its files, for the same backend, context and arguments as `launch`."""
    engine = build_for_gpu(launch.backend, True, reporter) if launch.gpu else build(stock=True, reporter=reporter)
    target, draft = stock_files(engine, launch, reporter)
    known = known_flags(engine)
    if unknown := [flag for flag in arguments.flags(launch.extra) if flag not in known]:
        reporter.note(f"Stock llama.cpp runs without {', '.join(unknown)}, which it does not have.")
    extra = arguments.keeping(launch.extra, known.__contains__)
    extra = ["--device", launch.gpu.device, *extra] if launch.gpu else extra
    return Stock(engine, target, draft, launch.lookup, launch.context, launch.threads, extra)


def stock_files(engine: Path, launch: Launch, reporter: Reporter = SILENT) -> tuple[Path, Path | None]:
    """A file that stock loads runs as it is, and `w4` becomes Q4_0. `engine` is stock's."""
    target = launch.source or LocalSource(launch.name, launch.target)
    is_ours = has_our_types(launch.target)
    target_file = _quantized(engine, target, launch.target, "q4_0", reporter) if is_ours else launch.target
    if not launch.draft:
        return target_file, None
    draft = launch.draft_source or LocalSource(launch.draft.stem, launch.draft)
    is_ordinary = is_ordinary_draft(launch.draft)
    given = stored_gguf(draft, reporter=reporter) if draft.is_gguf else launch.draft  # not its 4-bit form
    if (draft.is_gguf or is_ordinary) and not has_our_types(given):
        return target_file, given
    file_type = "q4_0" if is_ours or bits_per_weight(launch.target) < FEW_BITS else "q8_0"
    return target_file, _quantized(engine, draft, launch.draft, file_type, reporter, None if is_ordinary else target)


def _quantized(
    engine: Path, source: Source, ours: Path, file_type: str, reporter: Reporter, target: Source | None = None
) -> Path:
    """`target` is given for a DSpark draft."""
    key = short_hash("stock", load_lockfile().engine.sha256, source.key(), target and target.key(), file_type)
    output = paths.stored("models") / f"{source.name[:80]}-{file_type}-{key}.gguf"
    with exclusive(paths.stored("locks") / f"{key}.lock", reporter, f"quantizing {source.name}"):
        if output.is_file():
            return output
        needed = 3 * ours.stat().st_size
        require_space(output.parent, needed, f"Stock's {file_type} file", "set DSPARK_HOME to a folder on another disk")
        reporter.note(f"Making a {file_type} file of {source.name} for stock llama.cpp, once.")
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch, whole_file(output) as partial:
            readable = Path(scratch, "readable.gguf")
            if source.is_gguf:
                from dspark.convert.portable import write_stock_copy

                write_stock_copy(ours, readable, "exact", reporter)
            else:
                # A draft's acceptance counts, so it is rounded only once. A target has just 4 bits to begin with.
                convert_to(source, readable, "bf16" if target else "q8_0", None, target, reporter)
            options = ["--allow-requantize", "--override-kv", f"dspark.type=str:{file_type}"]
            run_quantizer(engine, readable, partial, file_type, options, f"Quantizing to {file_type}", reporter)
    return output

"""GGUF files for sources: fetched and converted on first use, then kept under the home."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dspark.runtime import paths
from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, short_hash
from dspark.runtime.modelfile.draft_match import check_files_match, is_unrounded_draft
from dspark.runtime.modelfile.header import FORMAT_VERSION, OUR_TYPE_IDS, PAIR_KEY, TARGET_KEY, read_header
from dspark.runtime.modelfile.parts import parts_of
from dspark.runtime.models.checksums import checksum_path, is_intact, is_recorded
from dspark.runtime.models.in_use import files_in_use
from dspark.runtime.models.resolve import DemoDraft, LocalSource, Source, gguf_path
from dspark.runtime.models.upkeep import ensure_stored, require_intact
from dspark.runtime.progress import SILENT, Reporter

if TYPE_CHECKING:
    from dspark.convert.adapters import Adapted
    from dspark.convert.quantize.recipe import PassageWriter, Recipe


def convert_to(
    source: Source,
    output: Path,
    file_type: str | None,
    head: str | None,
    target: Source | None,
    reporter: Reporter = SILENT,
) -> None:
    from dspark.convert.conversion import convert

    if recipe := _pinned_recipe(source, file_type, head):
        return quantize_to(source, output, recipe, target, reporter)
    with _opened(source, reporter) as model, _opened_target(target, reporter) as target_path:
        convert(model, output, file_type, head, target_path, source.origin, reporter)


def quantize_to(
    source: Source,
    output: Path,
    recipe: "Recipe",
    target: Source | None,
    reporter: Reporter = SILENT,
    write_passages: "PassageWriter | None" = None,
) -> None:
    from dspark.convert.quantize.pipeline import quantize

    def engine_with(program: str) -> Path:
        return build(reporter=reporter, tools=[program])

    # Two processes would share the work folder.
    lock = paths.stored("locks") / f"{short_hash(str(output.resolve()))}.lock"
    with (
        exclusive(lock, reporter, f"writing {output.name}"),
        _opened(source, reporter) as opened,
        _opened_target(target, reporter) as target_path,
    ):
        quantize(opened, output, recipe, engine_with, target_path, source.origin, reporter, write_passages)


def stored_gguf(
    source: Source,
    file_type: str | None = None,
    head: str | None = None,
    target: Source | None = None,
    reporter: Reporter = SILENT,
    rereads: bool = False,
) -> Path:
    """`target` is given for a DSpark draft. A source's default type has one file, whether or not `file_type` names it.

    With `rereads`, every byte of a stored file is checked, even if nothing has written to it.
    """
    if path := gguf_path(source):
        return require_intact(path)
    if source.is_gguf:
        return _linked(source, reporter)
    if recipe := _pinned_recipe(source, file_type, head):
        better = _quantized_place(source, replace(recipe, is_thorough=True), target)
        if better.is_file() and is_intact(better, rereads):
            return better
        return stored_quantized(source, recipe, target, reporter, rereads)

    default, output = (_place(source, kind, head, target) for kind in (None, file_type))
    may_be_default = file_type and (default.is_file() or not output.is_file())
    if may_be_default and file_type == (_stored_field(default, "dspark.type") or _default_type(source, reporter)):
        output = default

    def make() -> None:
        with _replacing(output):
            convert_to(source, output, file_type, head, target, reporter)

    return ensure_stored(output, make, [source, target] if target else [source], reporter, rereads)


def stored_quantized(
    source: Source,
    recipe: "Recipe",
    target: Source | None = None,
    reporter: Reporter = SILENT,
    rereads: bool = False,
    write_passages: "PassageWriter | None" = None,
) -> Path:
    output = _quantized_place(source, recipe, target)

    def make() -> None:
        if source.quantized_to and not recipe.is_thorough:
            reporter.note(
                f"{source.name} is quantized to {recipe.file_type} on this computer, once. That takes minutes. "
                f"For a more exact file, which takes longer, run dspark quantize {source.name} --type {recipe.file_type}"
            )
        with _replacing(output):
            quantize_to(source, output, recipe, target, reporter, write_passages)

    return ensure_stored(output, make, [source, target] if target else [source], reporter, rereads)


def stored_draft(
    draft: Source, target: Source, target_type: str | None = None, reporter: Reporter = SILENT, rereads: bool = False
) -> Path:
    """A DSpark draft is converted for its target. An ordinary model has the same file as when it runs alone."""
    if draft.is_gguf and target_type in (None, "w4"):
        return _fast_gguf_draft(draft, target, reporter, rereads)
    # Whoever asks for a stock type wants a draft that stock llama.cpp loads too.
    file_type = {"w4": None, "exact": "q8_0"}.get(target_type or "w4", target_type)
    its_target = target if _needs_target(draft, target, file_type, reporter) else None
    return stored_gguf(draft, file_type, None, its_target, reporter, rereads)


def _fast_gguf_draft(draft: Source, target: Source, reporter: Reporter, rereads: bool) -> Path:
    """The 4-bit form of a 16-bit DSpark draft, made for this target. Any other file runs as it is."""
    from dspark.convert.versions import DRAFT_VERSION

    output = _named(draft, "w4", short_hash(draft.key(), target.key(), DRAFT_VERSION, FORMAT_VERSION))
    if output.is_file() and is_intact(output, rereads):
        return output
    if not is_unrounded_draft(original := stored_gguf(draft, reporter=reporter)):
        return original
    target_file = stored_gguf(target, reporter=reporter)
    check_files_match(original, read_header(original, brief=True), target_file, read_header(target_file, brief=True))

    def make() -> None:
        from dspark.convert.quantize.gguf_draft import write_w4_draft

        pair = short_hash(*(str(source.place or source.argument) for source in (draft, target)))
        _free_outdated(output, pair)
        labels = {"dspark.source": draft.origin, TARGET_KEY: target.name, PAIR_KEY: pair}
        write_w4_draft(original, target_file, output, labels, reporter)

    try:
        return ensure_stored(output, make, [draft, target], reporter)
    except (DsparkError, OSError) as error:
        reporter.note(f"Warning: {draft.name} runs as it is, which is slower, as its 4-bit form failed. {error}")
        return original


def _free_outdated(output: Path, pair: str) -> None:
    """Frees the 4-bit forms that were made before one of the pair's files changed, which nothing would find again."""
    for file in output.parent.glob(f"{glob.escape(output.stem.rpartition('-')[0])}-*.gguf"):
        if file != output and is_recorded(file) and _stored_field(file, PAIR_KEY) == pair:
            _free_unless_in_use(_place(_file_source(file), "portable"))
            _free_unless_in_use(file)


def _free_unless_in_use(file: Path) -> None:
    if file.is_file() and os.path.realpath(file) not in files_in_use():
        file.unlink()
        checksum_path(file).unlink(missing_ok=True)


def is_stored(source: Source, target: Source | None = None) -> bool:
    """Whether it has a GGUF file of its default type: alone, or as a draft for `target`."""
    if recipe := _pinned_recipe(source, None, None):
        return any(_quantized_place(source, replace(recipe, is_thorough=way), None).is_file() for way in (False, True))
    return bool(gguf_path(source)) or any(_place(source, target=each).is_file() for each in (None, target))


def has_our_types(path: Path) -> bool:
    return any(
        tensor.type_id in OUR_TYPE_IDS for part in parts_of(path) for tensor in read_header(part).tensors.values()
    )


def portable_gguf(path: Path, reporter: Reporter = SILENT) -> Path:
    """For a backend without our kernels: the file itself, or a copy in llama.cpp's types in the store."""
    source = _file_source(path)
    output = _place(source, "portable")
    if not output.is_file() and not has_our_types(path):
        return path

    def make() -> None:
        from dspark.convert.portable import write_stock_copy

        write_stock_copy(path, output, "portable", reporter)

    return ensure_stored(output, make, [source], reporter)


def _file_source(path: Path) -> Source:
    return LocalSource(re.sub(r"-[0-9a-f]{12}$", "", path.stem), path)


@contextmanager
def _replacing(output: Path) -> Iterator[None]:
    """Frees the portable copy of an earlier file, which nothing would find again."""
    portable = _place(_file_source(output), "portable")
    yield
    _free_unless_in_use(portable)


def _place(source: Source, file_type: str | None = None, head: str | None = None, target: Source | None = None) -> Path:
    """Any change to this key loses the files that users have stored. For a better conversion, see convert/versions.py."""
    return _named(source, file_type, short_hash(source.key(), target and target.key(), file_type, head, FORMAT_VERSION))


def _quantized_place(source: Source, recipe: "Recipe", target: Source | None) -> Path:
    key = short_hash(source.key(), target and target.key(), recipe.key(), FORMAT_VERSION)
    return _named(source, recipe.file_type, key)


def _named(source: Source, file_type: str | None, key: str) -> Path:
    return paths.home() / "models" / ("-".join(filter(None, (source.name[:80], file_type, key))) + ".gguf")


@contextmanager
def _opened(source: Source, reporter: Reporter) -> Iterator["Path | Adapted"]:
    from dspark.convert.adapters import Adapted, unusable_base

    with source.opened(reporter) as path, ExitStack() as stack:
        base = source.base
        try:
            base_folder = stack.enter_context(base.opened(reporter)) if base else None
        except DsparkError as error:
            raise unusable_base(source.name, error) from error
        yield Adapted(path, base_folder) if base_folder else path


def _opened_target(target: Source | None, reporter: Reporter) -> AbstractContextManager["Path | Adapted | None"]:
    return _opened(target, reporter) if target else nullcontext()


def _pinned_recipe(source: Source, file_type: str | None, head: str | None) -> "Recipe | None":
    if not source.quantized_to or file_type not in (None, source.quantized_to):
        return None
    if head:
        raise DsparkError(
            f"--head does not apply to {source.name} in {source.quantized_to}, which is quantized, not converted.",
            "Leave out --head, or add a --type such as q8_0.",
        )
    from dspark.convert.quantize.recipe import Recipe

    return Recipe(source.quantized_to)


def _stored_field(path: Path, key: str) -> object:
    with suppress(OSError, DsparkError):
        return read_header(path, brief=True).fields.get(key)
    return None


def _default_type(source: Source, reporter: Reporter) -> str:
    from dspark.convert.conversion import default_type
    from dspark.convert.lora.merged import open_checkpoint

    with _opened(source, reporter) as model:
        return default_type(open_checkpoint(model))


def _needs_target(draft: Source, target: Source, file_type: str | None, reporter: Reporter) -> bool:
    """A stored file tells which kind of draft it is, so that a warm start need not open the checkpoint."""
    if draft.is_gguf or draft.quantized_to or draft.base:
        return False
    if isinstance(draft, DemoDraft):
        return True
    for its_target in (target, None):
        if any(_place(draft, kind, target=its_target).is_file() for kind in (None, file_type)):
            return bool(its_target)
    from dspark.convert.checkpoint import Checkpoint

    with draft.opened(reporter) as folder:
        return Checkpoint(folder).is_draft


def _linked(source: Source, reporter: Reporter) -> Path:
    """A link into the Hub cache, made once the file is verified, so that later starts do not hash it again."""
    link, downloaded = _place(source), []

    def make() -> None:
        with source.opened(reporter) as file, suppress(OSError):  # Windows allows links only in developer mode
            downloaded.append(file)
            link.unlink(missing_ok=True)
            link.symlink_to(file.absolute())

    return link if ensure_stored(link, make, [source], reporter).is_file() else downloaded[0]

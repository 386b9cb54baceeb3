"""Quantizes a checkpoint or a GGUF file: to `w4` here, and to llama.cpp's types through the engine."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from dspark.convert.adapters import Adapted
from dspark.convert.conversion import check_output, convert
from dspark.convert.draft import Target
from dspark.convert.lora.merged import open_checkpoint
from dspark.convert.quantize.balance import Balance, balance_layers
from dspark.convert.quantize.importance import HEAD, Importance, fitted_to, read_importance
from dspark.convert.quantize.layer import obstacle
from dspark.convert.quantize.recipe import NEED_IMPORTANCE, PassageWriter, Recipe, built_in_text
from dspark.convert.quantize.thorough import FIRST_STEP, require_memory, round_thoroughly
from dspark.convert.quantize.w4 import count_fallbacks, plan_w4
from dspark.convert.stored import StoredModel
from dspark.convert.weights import Weights
from dspark.convert.writer import FILE_TYPES, PlannedTensor, format_version, require_room, write_gguf
from dspark.runtime.engine.build import IMATRIX, QUANTIZE
from dspark.runtime.engine.programs import measure_importance, quantized_size, run_quantizer
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import sha256_of, short_hash, whole_file, write_error
from dspark.runtime.modelfile.draft_match import check_draft_matches, traits_of
from dspark.runtime.modelfile.header import SKETCH_TENSORS
from dspark.runtime.progress import SILENT, Reporter

TWICE = "Quantizing twice adds the errors of both; start from the 16-bit model if you can."
KEPT = "kept-"
"""Starts the name of the folder of finished steps. The rest is a hash of the model and the recipe."""


def quantize(
    model: Path | Adapted,
    output: Path,
    recipe: Recipe,
    engine_with: Callable[[str], Path],
    target: Path | Adapted | None = None,
    source: str | None = None,
    reporter: Reporter = SILENT,
    write_passages: PassageWriter | None = None,
) -> None:
    """Writes `output` whole, or not at all. No other process may be quantizing to it.

    `model` and a draft's `target` are checkpoint folders or GGUF files. `source` is recorded as by `convert`, unless
    the model is a file that records its own. `engine_with` gives the folder of an engine that has a program. A thorough
    recipe needs `write_passages`.
    """
    check_output(output, target)
    path = model.folder if isinstance(model, Adapted) else model
    for role, given_path in (("model", path), ("importance matrix", recipe.imatrix)):
        if given_path and output.exists() and output.samefile(given_path):
            raise DsparkError(f"{output} is the {role} that was given.", "Name another output.")
    given = read_importance(recipe.imatrix) if recipe.imatrix else {}
    source = source or (path.resolve().name if path.is_dir() else path.stem)

    with _work_folder(output) as work:
        job = _Job(recipe, engine_with, write_passages, output, work, source, reporter)
        stored = job.open_checkpoint(model, target) if path.is_dir() else job.open_file(path, target)
        importance = fitted_to(stored.header, job.name, given, recipe.imatrix) if recipe.imatrix else {}
        head = _target_head(stored, job.name, target, reporter) if target else None
        if recipe.file_type == "w4":
            job.write_w4(stored, importance, head)
        else:
            job.write_stock(stored)


@contextmanager
def _work_folder(output: Path) -> Iterator[Path]:
    """Beside the output, as the temporary folder is often small. A failure leaves only what a rerun can go on from."""
    work = output.with_name(f".{output.name}.0.partial")  # named like a partial file, so that `clean` finds it
    _clear(work)
    try:
        try:
            work.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(output, error) from error
        yield work
        shutil.rmtree(work, ignore_errors=True)
    finally:
        _clear(work)


def _clear(work: Path) -> None:
    """Removes the folder, but for finished steps."""
    if not any(work.glob(f"{KEPT}*/{FIRST_STEP}")):
        return shutil.rmtree(work, ignore_errors=True)
    for file in (*work.iterdir(), *work.glob(f"{KEPT}*/.*.partial")):
        with suppress(OSError):
            file.unlink()


def _target_head(draft: StoredModel, name: str, path: Path | Adapted, reporter: Reporter) -> Weights | None:
    target = Target.open(path, reporter)
    taps = [layer - 1 for layer in draft.header.model_field("target_layers") or []]
    check_draft_matches(name, traits_of(draft.header), taps, target.name, target.traits)
    return target.head


@dataclass(frozen=True)
class _Job:
    recipe: Recipe
    engine_with: Callable[[str], Path]
    write_passages: PassageWriter | None
    output: Path
    work: Path
    source: str
    reporter: Reporter

    @property
    def name(self) -> str:
        return self.source.partition("@")[0].rpartition("/")[2]

    @property
    def title(self) -> str:
        return f"Quantizing {self.name} to {self.recipe.file_type}"

    def open_checkpoint(self, model: Path | Adapted, target: Path | Adapted | None) -> StoredModel:
        checkpoint = open_checkpoint(model)
        if checkpoint.is_draft:
            self.recipe.check_for_draft()
        if checkpoint.is_quantized:
            self.reporter.note(
                f"Warning: {checkpoint.folder} already holds 4-bit AWQ weights. {TWICE} dspark convert keeps them exactly."
            )
        # The checkpoint's own type loses nothing. For AWQ weights and an adapter's sums, F16 comes closest.
        (commonest, _), *_ = Counter(tensor.dtype for tensor in checkpoint.tensors.values()).most_common() or [("", 0)]
        is_computed = checkpoint.is_quantized or checkpoint.base
        file_type = commonest.lower() if commonest in ("BF16", "F32") and not is_computed else "f16"
        converted = self.work / f"{file_type}.gguf"
        convert(model, converted, file_type, None, target, self.source, self.reporter)
        return StoredModel(converted)

    def open_file(self, path: Path, target: Path | Adapted | None) -> StoredModel:
        model = StoredModel(path)
        if model.is_draft:
            self.recipe.check_for_draft()
        elif target:
            raise DsparkError(f"--target is for drafts, and {path} is not one.", "Leave out --target.")
        if model.quantized_type:
            self.reporter.note(f"Warning: {path} is already quantized, to {model.quantized_type}. {TWICE}")
        return model

    def write_w4(self, model: StoredModel, importance: Importance, head: Weights | None) -> None:
        outline = plan_w4(model, {}, Balance(), head)
        require_room(self.output, model.header_bytes + sum(tensor.n_bytes for tensor in outline))
        if n_fallbacks := count_fallbacks(outline):
            self.reporter.note(f"{n_fallbacks} tensors take a larger type: w4 needs matrices with widths of 256.")
        if model.is_draft and not head and HEAD not in model.weights:
            self.reporter.note("With --target, the draft would get a 4-bit copy of its target's head, and run faster.")

        if self.recipe.is_thorough and not model.is_draft:
            if not (reason := obstacle(model) or ("its widths do not all suit w4" if n_fallbacks else None)):
                return self._write_thorough(model)
            self.reporter.note(f"{self.name} gets the quick method, because {reason}.")

        if measured := self._calibrate(model):
            importance = fitted_to(model.header, self.name, read_importance(measured), measured)
        tensors = plan_w4(model, importance, balance_layers(model, importance, self.reporter), head)
        self._write(model, FILE_TYPES["w4"], tensors, self.title)

    def _write_thorough(self, model: StoredModel) -> None:
        require_memory(model, self.title)
        kept = self.work / f"{KEPT}{short_hash(sha256_of(model.path), self.recipe.key())}"
        for other in set(self.work.glob(f"{KEPT}*")) - {kept}:
            shutil.rmtree(other, ignore_errors=True)
        # The finished layers were balanced by this matrix, and another engine might measure it differently.
        if not (measured := kept / "imatrix.gguf").exists() and (fresh := self._calibrate(model)):
            kept.mkdir(exist_ok=True)
            with whole_file(measured) as partial:
                fresh.replace(partial)
        importance = fitted_to(model.header, self.name, read_importance(measured), measured)
        plan = plan_w4(model, importance, balance_layers(model, importance, self.reporter), None, is_thorough=True)

        def write_passages(rough: Path, n_tokens: int) -> list[list[int]]:
            assert self.write_passages
            try:
                return self.write_passages(rough, n_tokens, self.recipe.text and self.recipe.text[1], self.reporter)
            except DsparkError as error:
                cause = f"{self.name} could not write text to calibrate on. {error}"
                raise DsparkError(cause, "With --quick, it does not have to.") from error

        self.reporter.note("This is slow, unlike --quick. If it is stopped, the same command goes on where it was.")
        tensors = round_thoroughly(model, plan, write_passages, kept, self.title, self.reporter)
        self._write(model, FILE_TYPES["w4"], tensors, f"Writing {self.output.name}")

    def write_stock(self, model: StoredModel) -> None:
        engine, file_type = self.engine_with(QUANTIZE), self.recipe.file_type
        options: list[object] = ["--allow-requantize"]
        if model.is_draft:
            options += ["--tensor-type", "^markov_w=q8_0"]  # only a few rows are read per token
        # The engine's file is copied, to put its metadata in the order that a warm start needs.
        require_room(self.output, 2 * (model.header_bytes + quantized_size(engine, model.path, file_type, options)))

        if imatrix := self.recipe.imatrix or self._calibrate(model):
            options += ["--imatrix", imatrix.absolute()]
        run_quantizer(engine, model.path, self.work / "quantized.gguf", file_type, options, self.title, self.reporter)
        result = StoredModel(self.work / "quantized.gguf")
        tensors = [PlannedTensor(name, weights, weights.encoding) for name, weights in result.weights.items()]
        tensors = [tensor for tensor in tensors if tensor.name not in SKETCH_TENSORS]  # stock would refuse them
        self._write(model, result.header.fields["general.file_type"], tensors, f"Writing {self.output.name}")

    def _text(self, model: StoredModel) -> tuple[str, str] | None:
        """The name and the contents of the text to calibrate on, if any."""
        if self.recipe.text:
            return self.recipe.text
        is_needed = self.recipe.file_type in ("w4", *NEED_IMPORTANCE) and not (self.recipe.imatrix or model.is_draft)
        return built_in_text() if is_needed else None

    def _calibrate(self, model: StoredModel) -> Path | None:
        if not (text := self._text(model)):
            return None
        name, contents = text
        copy, imatrix = self.work / "text.txt", self.work / "imatrix.gguf"
        copy.write_bytes(contents.encode())
        measure_importance(self.engine_with(IMATRIX), model.path, copy, name, imatrix, self.reporter)
        return imatrix

    def _write(self, model: StoredModel, type_id: int, tensors: list[PlannedTensor], title: str) -> None:
        # No hash of the vocabulary is added to another converter's file, whose padding tokens may differ from ours.
        changes: dict[str, Any] = {
            "general.file_type": type_id,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            "dspark.format_version": format_version(tensors),
            "dspark.type": self.recipe.file_type,
            "dspark.source": model.header.fields.get("dspark.source", self.source),
        }
        if self.recipe.imatrix:
            changes["quantize.imatrix.file"] = self.recipe.imatrix.name.encode(errors="replace")
        elif text := self._text(model):
            changes["quantize.imatrix.dataset"] = text[0].encode(errors="replace")
        write_gguf(self.output, model.architecture, model.fields(changes), tensors, title, self.reporter)

"""The checkpoint that peft would run: the base's tensors with an adapter's changes, computed as they are read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dspark.convert import awq
from dspark.convert.adapters import MERGE_IT, Adapted, unusable_base
from dspark.convert.architectures import architecture_of
from dspark.convert.blocks import Floats
from dspark.convert.checkpoint import Checkpoint, Tensor, name_some
from dspark.convert.config import Config
from dspark.convert.lora.adapter import Adapter, Role
from dspark.convert.target import EMBEDDING, HEAD, shares_head
from dspark.convert.weights import PlainWeights
from dspark.runtime.errors import DsparkError

NAME_THE_BASE = "Name the model that it was trained on with --base."
Rows = Callable[[slice], Floats]


@dataclass(frozen=True)
class ComputedTensor(Tensor):
    compute: Rows

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], file: Path, compute: Rows) -> "ComputedTensor":
        return cls(name, "F32", shape, file, np.zeros(0, np.uint8), compute)

    def rows(self, rows: slice) -> Floats:
        return self.compute(rows)


def open_checkpoint(model: Path | Adapted) -> Checkpoint:
    return Checkpoint(model) if isinstance(model, Path) else MergedCheckpoint(model)


class MergedCheckpoint(Checkpoint):
    def __init__(self, model: Adapted) -> None:
        self._adapter = adapter = Adapter(model.folder)
        try:
            self.base = base = Checkpoint(model.base)
            self.tensors, is_tied = _unpacked(base), shares_head(base, architecture_of(base))
        except DsparkError as error:
            raise unusable_base(model.folder.name, error) from error
        self.folder, self.unread_files = model.folder, base.unread_files

        changes = dict(adapter.changes)
        if is_tied and changes.keys() & {EMBEDDING, HEAD}:
            base.require([EMBEDDING])
            self.tensors[HEAD] = self.tensors[EMBEDDING]
            for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
                shared = {role: tensor for role, tensor in changes.get(other, {}).items() if role == Role.shared}
                changes[name] = shared | changes.get(name, {})
        if unknown := [part.name for name in changes.keys() - self.tensors.keys() for part in changes[name].values()]:
            raise DsparkError(
                f"{self.folder} holds tensors that have no place in {base.folder}: {name_some(sorted(unknown))}.",
                NAME_THE_BASE,
            )
        self.tensors |= {name: self._merged(name, parts) for name, parts in changes.items()}
        if is_tied and Role.token_rows in changes.get(EMBEDDING, {}) and Role.token_rows not in changes[HEAD]:
            self.tensors[HEAD] = self._with_token_rows(
                self.tensors[HEAD], EMBEDDING, changes[EMBEDDING][Role.token_rows]
            )

        self.require([EMBEDDING])
        vocabulary, n_outputs = (self.tensors.get(name, self.tensors[EMBEDDING]).shape[0] for name in (EMBEDDING, HEAD))
        if vocabulary != n_outputs:
            raise DsparkError(
                f"With {self.folder}, {EMBEDDING} has {vocabulary} tokens and {HEAD} has {n_outputs}: "
                "the adapter was saved with only one of the tables that were resized.",
                "Train it with both embed_tokens and lm_head in modules_to_save, or in target_modules.",
            )
        values = base.config.values | {"vocab_size": vocabulary, "quantization_config": None}
        self.config = Config(base.config.path, values)
        values["tie_word_embeddings"] = shares_head(self, architecture_of(self))

    def _merged(self, name: str, parts: dict[Role, Tensor]) -> Tensor:
        tensor = self.tensors[name]
        if whole := parts.get(Role.own) or parts.get(Role.shared):
            is_table = name in (EMBEDDING, HEAD)  # added tokens change their length
            self._check_shape(whole, whole.shape[:1] + tensor.shape[1:] if is_table else tensor.shape)
            tensor = whole
        if parts.keys() & {Role.down, Role.up, Role.magnitude}:
            tensor = self._with_lora(tensor, name, parts)
        if Role.token_rows in parts:
            tensor = self._with_token_rows(tensor, name, parts[Role.token_rows])
        return replace(tensor, name=name)

    def _with_lora(self, tensor: Tensor, name: str, parts: dict[Role, Tensor]) -> Tensor:
        settings, module = self._adapter.settings, name.removesuffix(".weight")
        if len(tensor.shape) != 2 or (settings.is_dora and name == EMBEDDING):
            kind = "DoRA" if settings.is_dora else "LoRA"
            raise DsparkError(f"{self.folder} has {kind} on {module}, which dspark does not merge.", MERGE_IT)
        needed = {Role.down, Role.up, *[Role.magnitude] * settings.is_dora}
        if (present := parts.keys() & {Role.down, Role.up, Role.magnitude}) != needed:
            raise DsparkError(
                f"For {module}, {self.folder} holds {name_some(sorted(parts[role].name for role in present))}, "
                f"and its settings call for {len(needed)} tensors.",
                "Check that adapter_config.json belongs to these weights.",
            )

        # An embedding's rows are its inputs, and a linear layer's rows its outputs.
        outputs, inputs = tensor.shape[::-1] if name == EMBEDDING else tensor.shape
        rank, scale = settings.rank(module), np.float32(settings.scale(module))
        down, up = self._values(parts[Role.down], (rank, inputs)), self._values(parts[Role.up], (outputs, rank))
        left, right = (down.T, up.T) if name == EMBEDDING else (up, down)
        lengths = self._values(parts[Role.magnitude], (outputs,)).T if settings.is_dora else None

        def compute(rows: slice) -> Floats:
            values: Floats = PlainWeights(tensor).values(rows) + (scale * left[rows]) @ right
            if lengths is not None:
                values *= lengths[rows] / np.linalg.norm(values, axis=1, keepdims=True)
            return values

        return ComputedTensor.of(name, tensor.shape, parts[Role.up].file, compute)

    def _with_token_rows(self, tensor: Tensor, name: str, trained: Tensor) -> Tensor:
        """`name` is the table that the rows were trained for."""
        module, count = name.removesuffix(".weight"), (trained.shape or (0,))[0]
        tokens = self._adapter.settings.trained_tokens(module, count, tensor.shape[0])
        new_rows = self._values(trained, (count, *tensor.shape[1:]))
        places = np.full(tensor.shape[0], -1)
        places[tokens] = range(count)

        def compute(rows: slice) -> Floats:
            return np.where(places[rows, None] < 0, PlainWeights(tensor).values(rows), new_rows[places[rows]])

        return ComputedTensor.of(tensor.name, tensor.shape, trained.file, compute)

    def _values(self, tensor: Tensor, shape: tuple[int, ...]) -> Floats:
        self._check_shape(tensor, shape)
        return PlainWeights(tensor).values(slice(None))

    def _check_shape(self, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise DsparkError(
                f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, but the base and "
                f"adapter_config.json imply {list(shape)}.",
                f"{NAME_THE_BASE} If tokens were added, save it with save_embedding_layers=True.",
            )


def _unpacked(base: Checkpoint) -> dict[str, Tensor]:
    """The base's tensors, with AWQ's as the plain weights that they stand for: a sum no longer fits their 4 bits."""
    awq.check_quantization(base)
    tensors = dict(base.tensors)
    for stem in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        base.require([f"{stem}.{part}" for part in awq.PARTS])
        codes, *_ = [tensors.pop(f"{stem}.{part}") for part in awq.PARTS]
        weights = awq.AwqWeights(base, stem, (codes.shape[-1] * 8, codes.shape[0]))
        tensors[f"{stem}.weight"] = ComputedTensor.of(f"{stem}.weight", weights.shape, codes.file, weights.values)
    return tensors

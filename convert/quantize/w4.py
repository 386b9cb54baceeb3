"""Which type each tensor of a GGUF file takes in a `w4` file, and the weights that go into it."""

import re

from dspark.convert import blocks
from dspark.convert.blocks import Bytes, Floats
from dspark.convert.encodings import F32, Q4_0, Q5_0, Q8_0, W4, W6, Encoding, first_fitting
from dspark.convert.quantize.balance import Balance
from dspark.convert.quantize.importance import EMBEDDING, HEAD, Importance, Inputs
from dspark.convert.quantize.search import search
from dspark.convert.sketch import HeadSketch
from dspark.convert.stored import StoredModel, StoredWeights
from dspark.convert.weights import Weights
from dspark.convert.writer import PlannedTensor
from dspark.runtime.modelfile.header import SKETCH

PRODUCTS = re.compile(
    r"(fc|blk\.\d+\.(attn_(q|k|v|qkv|output|gate|q_a|q_b|kv_a_mqa)|ffn_(gate|up|gate_up|down)(_exps|_shexp)?"
    r"|shortconv\.(in|out)_proj|ssm_(in|out)))\.weight"
)
"""The large matrices that are only ever multiplied. Routers, convolutions and the like keep their type."""
TABLES = (EMBEDDING, "per_layer_token_embd.weight", "markov_w1.weight", "markov_w2.weight")
"""The lookup tables, of which a token reads only a few rows."""


class SearchedWeights(Weights):
    least_rows = 512  # the search takes one group of every row at a time

    def __init__(self, source: Weights, name: str, importance: Importance, balance: Balance) -> None:
        self.name, self.shape, self._source = name, source.shape, source
        self._columns, self._rows = balance.columns.get(name), balance.rows.get(name)
        inputs = importance.get(name) or Inputs.unknown(self.shape[-1])
        self._inputs = inputs if self._columns is None else inputs.divided(self._columns)

    def values(self, rows: slice) -> Floats:
        values = self._source.values(rows)
        if self._columns is not None:
            values = values * self._columns
        return values if self._rows is None else values * self._rows[rows, None]

    def round(self, values: Floats, encoding: Encoding) -> Bytes:
        if encoding.bits:
            return blocks.pack(search(values, self._inputs, encoding.bits), encoding.bits)
        return super().round(values, encoding)


def plan_w4(
    model: StoredModel, importance: Importance, balance: Balance, target_head: Weights | None, is_thorough: bool = False
) -> list[PlannedTensor]:
    """`target_head` is for a draft, which gets a rough copy of it if it has no head of its own."""
    tensors = []
    for name, stored in model.weights.items():
        is_scaled = name in balance.columns or name in balance.rows
        encoding = encoding_in_w4(model, stored, is_thorough) or (F32 if is_scaled else stored.encoding)
        is_kept = encoding == stored.encoding and not is_scaled
        tensors.append(
            PlannedTensor(name, stored if is_kept else SearchedWeights(stored, name, importance, balance), encoding)
        )
    if target_head and HEAD not in model.weights:
        head = SearchedWeights(target_head, HEAD, {}, Balance())
        tensors.append(PlannedTensor(HEAD, head, first_fitting(head.shape[-1], W4, Q4_0)))
    sketched = target_head or model.weights.get(HEAD)
    if model.is_draft and sketched and SKETCH not in model.weights and HeadSketch.suits(*sketched.shape):
        tensors += HeadSketch(sketched).tensors()
    return tensors


def count_fallbacks(tensors: list[PlannedTensor]) -> int:
    return sum(not tensor.encoding.bits for tensor in tensors if PRODUCTS.fullmatch(tensor.name))


def encoding_in_w4(model: StoredModel, weights: StoredWeights, is_thorough: bool = False) -> Encoding | None:
    """The type that a tensor takes, or None if it keeps its own."""
    name, width = weights.name, weights.shape[-1]
    if name == HEAD and model.is_draft:
        return first_fitting(width, W4, Q4_0)
    # A tied model keeps its one table. W6 is as quick a head as a copy would be, and the file is smaller.
    if name == HEAD or (name == EMBEDDING and HEAD not in model.weights and not model.is_draft):
        return first_fitting(width, W6)
    if name in TABLES:
        return first_fitting(width, Q8_0)
    if name == "conf_proj.weight":
        return F32
    if not PRODUCTS.fullmatch(name):
        return None
    if len(weights.shape) != 2:
        return first_fitting(width, Q5_0)  # our kernels do not take experts
    if model.is_draft:
        return first_fitting(width, W4)
    return first_fitting(width, W6 if _takes_six_bits(model, name, is_thorough) else W4, Q5_0)


def _takes_six_bits(model: StoredModel, name: str, is_thorough: bool) -> bool:
    """The matrices whose errors cost the most for their size. A thorough file stays a little smaller than Q4_K_M."""
    if not is_thorough:
        return name.endswith(".attn_v.weight")
    _, layer, part, _ = name.split(".")
    n_layers = model.header.model_field("block_count")
    is_outer = min(int(layer), n_layers - 1 - int(layer)) < n_layers // 8
    return part.startswith("attn_") or (part == "ffn_down" and bool(is_outer))

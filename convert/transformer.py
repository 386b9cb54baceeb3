"""What targets and DSpark drafts share: dimensions, their metadata, and the tensors of a layer."""

from dataclasses import dataclass
from typing import Any

from dspark.convert.config import Config

LayerTensors = dict[str, tuple[str, tuple[int, ...]]]
"""Maps a tensor's name within a checkpoint's layer to its name within a GGUF block, and its shape."""


def _rope_settings(config: Config) -> Config:
    """Merges rope_parameters, which transformers 5 writes, with the older rope_scaling, which wins as it does there."""
    values: dict[str, Any] = {}
    for section in map(config.section, ("rope_parameters", "rope_scaling")):
        kind = section.get("rope_type", section.get("type"))
        if not kind and section.get("factor", 1) != 1:
            raise section.wrong("rope_type", "given with a scaling factor")
        values |= section.values | ({"rope_type": kind} if kind else {})
    return Config(config.path, values)


@dataclass(frozen=True)
class Dimensions:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rope_base: float
    rope: Config

    @classmethod
    def read(cls, config: Config, default_rope_base: float = 10000) -> "Dimensions":
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", width // heads)
        if heads % kv_heads:
            raise config.wrong("num_key_value_heads", f"a divisor of the {heads} attention heads")
        if head_size % 2:
            raise config.wrong("head_dim", "even")
        if config.get("hidden_act", "silu") != "silu":
            raise config.wrong("hidden_act", '"silu"')

        rope = _rope_settings(config)
        for source in (config, rope):
            if source.get("partial_rotary_factor", 1) != 1:
                raise source.wrong("partial_rotary_factor", "1")
        return cls(
            layers=config.count("num_hidden_layers"),
            width=width,
            feed_forward=config.count("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=config.count("vocab_size"),
            context=config.count("max_position_embeddings", 2048),
            norm_epsilon=config.number("rms_norm_eps", 1e-6),
            rope_base=rope.number("rope_theta", config.number("rope_theta", default_rope_base)),
            rope=rope,
        )

    @property
    def rope_type(self) -> str:
        return str(self.rope.get("rope_type", "default"))

    def fields(self, architecture: str) -> dict[str, Any]:
        values = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.norm_epsilon,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
        }
        return {f"{architecture}.{key}": value for key, value in values.items()}

    def head_norms(self) -> LayerTensors:
        return {f"self_attn.{x}_norm": (f"attn_{x}_norm", (self.head_size,)) for x in "qk"}

    def layer_tensors(self) -> LayerTensors:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "input_layernorm": ("attn_norm", (self.width,)),
            "self_attn.q_proj": ("attn_q", (queries, self.width)),
            "self_attn.k_proj": ("attn_k", (keys, self.width)),
            "self_attn.v_proj": ("attn_v", (keys, self.width)),
            "self_attn.o_proj": ("attn_output", (self.width, queries)),
            "post_attention_layernorm": ("ffn_norm", (self.width,)),
            "mlp.gate_proj": ("ffn_gate", (self.feed_forward, self.width)),
            "mlp.up_proj": ("ffn_up", (self.feed_forward, self.width)),
            "mlp.down_proj": ("ffn_down", (self.width, self.feed_forward)),
        }

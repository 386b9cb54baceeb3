"""The kinds of target that convert: how each departs from Llama, in its checkpoint and in llama.cpp."""

from typing import Any

from dspark.convert.checkpoint import Checkpoint
from dspark.convert.config import Config
from dspark.convert.transformer import Dimensions, LayerTensors
from dspark.runtime.errors import DsparkError

USE_STOCK_CONVERTER = "Convert it with llama.cpp's converter, and pass the GGUF file."


class Llama:
    name = "llama"
    """The architecture's name in GGUF."""
    final_norm = ("model.norm.weight", "output_norm.weight")
    """Its name in a checkpoint, and in GGUF."""
    rotates_neighbours = True
    """Whether llama.cpp pairs neighbouring query and key rows. transformers pairs the halves of a head."""
    takes_biases = True
    rope_scalings: tuple[str, ...] = ("linear", "llama3")
    default_rope_base = 10000.0

    def __init__(self, config: Config) -> None:
        self.config = config
        self.size = Dimensions.read(config, self.default_rope_base)
        self.is_tied = config.switch("tie_word_embeddings", False)

    def fields(self) -> dict[str, Any]:
        return self.size.fields(self.name)

    def layer_tensors(self, layer: int) -> LayerTensors:
        return self.size.layer_tensors()


class Granite(Llama):
    name = "granite"

    def fields(self) -> dict[str, Any]:
        multipliers = {
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        }
        return super().fields() | {f"granite.{key}": self.config.number(name, 1) for key, name in multipliers.items()}


class Qwen3(Llama):
    name = "qwen3"
    rotates_neighbours = False
    takes_biases = False
    rope_scalings = ("linear",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.switch("use_sliding_window", False):
            raise config.wrong("use_sliding_window", "false")
        if "sliding_attention" in str(config.get("layer_types")):
            raise config.wrong("layer_types", '"full_attention" for every layer')

    def layer_tensors(self, layer: int) -> LayerTensors:
        return self.size.layer_tensors() | self.size.head_norms()


class Lfm2(Llama):
    """Most layers mix the latest few tokens with a short convolution, in place of attention."""

    name = "lfm2"
    final_norm = ("model.embedding_norm.weight", "token_embd_norm.weight")
    rotates_neighbours = False
    takes_biases = False
    rope_scalings = ("linear",)
    default_rope_base = 1e6

    def __init__(self, config: Config) -> None:
        in_llama_terms = {
            "intermediate_size": self._feed_forward(config),
            "rms_norm_eps": config.number("norm_eps", 1e-5),
            "tie_word_embeddings": config.switch("tie_embedding", config.switch("tie_word_embeddings", True)),
        }
        super().__init__(Config(config.path, config.values | in_llama_terms))
        if self.size.heads * self.size.head_size != self.size.width:
            raise config.wrong("head_dim", "the hidden size divided by the number of heads")
        self._kernel = config.count("conv_L_cache", 3, least=2)
        self._attention_layers = self._read_attention_layers(config, self.size.layers)

    @staticmethod
    def _feed_forward(config: Config) -> int:
        """The first LFM2 models declare a size from which the real one is worked out."""
        size = config.count("block_ff_dim" if "block_ff_dim" in config.values else "intermediate_size")
        if not config.switch("block_auto_adjust_ff_dim", True):
            return size
        size = 2 * size // 3
        if config.values.get("block_ffn_dim_multiplier", 1) is None:
            return size
        size = int(size * config.number("block_ffn_dim_multiplier", 1))
        return size + -size % config.count("block_multiple_of", 256)

    @staticmethod
    def _read_attention_layers(config: Config, layers: int) -> list[int]:
        kinds, listed = config.get("layer_types"), config.get("full_attn_idxs")
        if kinds is None and isinstance(listed, list):
            return listed
        if (
            not isinstance(kinds, list)
            or len(kinds) != layers
            or any(k not in ("conv", "full_attention") for k in kinds)
        ):
            raise config.wrong("layer_types", f'"conv" or "full_attention" for each of the {layers} layers')
        return [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]

    def fields(self) -> dict[str, Any]:
        # llama.cpp knows a convolution layer by its having no key heads.
        kv_heads = [self.size.kv_heads * (layer in self._attention_layers) for layer in range(self.size.layers)]
        return super().fields() | {"lfm2.attention.head_count_kv": kv_heads, "lfm2.shortconv.l_cache": self._kernel}

    def layer_tensors(self, layer: int) -> LayerTensors:
        width = self.size.width
        shapes = dict((self.size.layer_tensors() | self.size.head_norms()).values())
        shapes |= {
            "shortconv.in_proj": (3 * width, width),
            "shortconv.conv": (width, 1, self._kernel),
            "shortconv.out_proj": (width, width),
        }
        attention = {
            **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
            **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
            "self_attn.out_proj": "attn_output",
        }
        convolution = {f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")}
        names = {
            "operator_norm": "attn_norm",
            **(attention if layer in self._attention_layers else convolution),
            "ffn_norm": "ffn_norm",
            "feed_forward.w1": "ffn_gate",
            "feed_forward.w3": "ffn_up",
            "feed_forward.w2": "ffn_down",
        }
        return {part: (name, shapes[name]) for part, name in names.items()}


BY_CLASS = {
    "LlamaForCausalLM": Llama,
    "GraniteForCausalLM": Granite,
    "Qwen3ForCausalLM": Qwen3,
    "Lfm2ForCausalLM": Lfm2,
}


def architecture_of(checkpoint: Checkpoint) -> Llama:
    if checkpoint.architecture not in BY_CLASS:
        raise DsparkError(
            f"{checkpoint.folder} holds a {checkpoint.architecture}, and a target must be one of: {', '.join(BY_CLASS)}. "
            "An embedding model or a reranker must be a BERT or an XLM-RoBERTa.",
            USE_STOCK_CONVERTER,
        )
    return BY_CLASS[checkpoint.architecture](checkpoint.config)

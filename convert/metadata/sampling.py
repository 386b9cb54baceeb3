"""A checkpoint's own sampling settings, as the GGUF keys that llama.cpp takes for its defaults."""

from pathlib import Path

from dspark.convert.config import Config, own_or_inherited, read_json
from dspark.runtime.progress import Reporter

FLOAT_SETTINGS = {
    "temperature": ("temp", 1e6),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "repetition_penalty": ("penalty_repeat", 1e6),
}
"""By transformers' name: llama.cpp's name, and the highest value."""
NOT_ABOUT_SAMPLING = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "max_length", "use_cache"),
    *("cache_implementation", "cache_config", "compile_config", "disable_compile", "return_dict_in_generate"),
}
"""The tokenizer takes the ids, and the server's context stands for `max_length`."""
NEUTRAL_AT_ONE = {
    *("num_beams", "num_beam_groups", "num_return_sequences"),
    *("typical_p", "length_penalty", "encoder_repetition_penalty", "guidance_scale"),
}


def sampling_fields(
    folder: Path, config: Config, reporter: Reporter, base: Path | None = None
) -> dict[str, float | int]:
    path = own_or_inherited("generation_config.json", folder, base)
    if path.is_file():
        settings = Config(path, read_json(path))
        if unused := [key for key, value in settings.values.items() if _is_unused(key, value)]:
            reporter.note(f"Warning: GGUF has no place for {', '.join(unused)} of {path}, so replies ignore that.")
    elif config.get("do_sample") is True:
        settings = config  # where transformers kept them before it had that file
    else:
        return {}

    found: dict[str, float | int] = {}
    for key, (name, highest) in FLOAT_SETTINGS.items():
        if (value := settings.get(key)) is not None:
            if type(value) not in (int, float) or not 0 <= value <= highest:
                raise settings.wrong(key, "a number from 0 to 1" if highest == 1 else "a number, at least 0")
            found[name] = float(value)
    if settings.get("top_k") is not None:
        found["top_k"] = max(settings.count("top_k", least=-1), 0)  # vLLM writes -1 for no limit
    if not settings.switch("do_sample", True):
        found["temp"] = 0.0
    return {f"general.sampling.{name}": value for name, value in found.items()}


def _is_unused(key: str, value: object) -> bool:
    is_read = key in (*FLOAT_SETTINGS, "top_k", "do_sample")
    is_irrelevant = key in NOT_ABOUT_SAMPLING or key.startswith(("_", "output_", "assistant_", "num_assistant_"))
    is_neutral = not value or (key in NEUTRAL_AT_ONE and value == 1)
    return not (is_read or is_irrelevant or is_neutral)

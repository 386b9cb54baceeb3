"""How sentence-transformers makes one vector of a text's tokens, which a model's own config does not say."""

import json
from pathlib import Path

from dspark.convert.architectures import USE_STOCK_CONVERTER
from dspark.convert.config import GET_IT_AGAIN, read_json, refuse_lfs_pointer
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.embedding import FIRST_TOKEN, LAST_TOKEN, MEAN

USUAL_FOLDER = "1_Pooling"
MODES = {"mean": MEAN, "mean_tokens": MEAN, "cls": FIRST_TOKEN, "cls_token": FIRST_TOKEN, "lasttoken": LAST_TOKEN}
KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
"""The server scales every vector to length 1."""


def read_pooling(folder: Path) -> int:
    path = folder / _pooling_folder(folder) / "config.json"
    if not path.is_file():
        raise DsparkError(
            f"{folder} has no {path.parent.name}/config.json, which says how its tokens become one vector.",
            "Use a model that sentence-transformers saved, with all its files. Or write that file yourself, as "
            '{"pooling_mode": "mean"} or {"pooling_mode": "cls"}.',
        )
    settings = read_json(path)
    # Older versions write a switch for each mode.
    modes = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in MODES:
        raise DsparkError(
            f"{path} pools by {mode or 'nothing'}, and the engine takes the mean, the first token or the last.",
            "Choose another model.",
        )
    return MODES[mode]


def _pooling_folder(folder: Path) -> str:
    """Refuses any further step, such as a dense layer, without which the vectors would be other ones."""
    if not (path := folder / "modules.json").is_file():
        return USUAL_FOLDER
    refuse_lfs_pointer(path)
    try:
        folders = {step["type"].rpartition(".")[2]: Path(step["path"]).name for step in json.loads(path.read_bytes())}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DsparkError(f"{path} is malformed ({error!r}).", GET_IT_AGAIN) from error
    if others := [kind for kind in folders if kind not in KNOWN_MODULES]:
        raise DsparkError(f"{path} lists a {others[0]} step, which dspark does not convert.", USE_STOCK_CONVERTER)
    return folders.get("Pooling", USUAL_FOLDER)

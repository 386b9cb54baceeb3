"""Measures how far quantized files are from a reference, on chats and on texts that no calibration has seen.

    python tools/bench/quantized_kl.py REFERENCE.gguf MODEL.gguf ... --texts FILE ... [--tokens N] [--floats]
    python tools/bench/quantized_kl.py W4.gguf --portable --texts FILE ...

The chats are the reference's own replies to the prompts of `dspark bench`. They and the reference's logits are kept
beside it, at 2 bytes for each token and vocabulary entry, so that later runs need only the models.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dspark.convert.encodings import F16
from dspark.convert.portable import write_stock_copy
from dspark.convert.stored import StoredModel
from dspark.convert.writer import FILE_TYPES, PlannedTensor, write_gguf
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.files import short_hash, whole_file
from dspark.runtime.host.cpu import default_threads
from dspark.runtime.measure.divergence import Passage, compare_logits, logits_of, text_passages
from dspark.runtime.measure.prompts import load_prompts
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server

REPLY_TOKENS = 256


def chats(reference: Path) -> list[Passage]:
    kept = reference.with_suffix(".chats.json")
    if not kept.exists():
        prompts = load_prompts(None)
        launch = Launch("reference", reference, None, "0", 16384, default_threads(), len(prompts), engine=build())
        with run_server(server_command(launch)) as server, ThreadPoolExecutor(len(prompts)) as pool:
            call = server.client.call

            def answer(seed: int) -> tuple[list[int], int]:
                text = call("/apply-template", {"messages": prompts[seed].messages})["prompt"]
                tokens = call("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]
                request = {"prompt": tokens, "n_predict": REPLY_TOKENS, "seed": seed, "return_tokens": True}
                return tokens + call("/completion", request)["tokens"], len(tokens)

            kept.write_text(json.dumps(list(pool.map(answer, range(len(prompts))))))
    return [Passage(*each) for each in json.loads(kept.read_text())]


@contextmanager
def opened(path: Path, as_floats: bool) -> Iterator[Path]:
    if not as_floats:
        yield path
        return
    model = StoredModel(path)
    tensors = [
        PlannedTensor(name, weights, F16 if weights.encoding.block > 1 else weights.encoding)
        for name, weights in model.weights.items()
    ]
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        copy, fields = Path(folder, path.name), model.fields({"general.file_type": FILE_TYPES["f16"]})
        write_gguf(copy, model.architecture, fields, tensors, f"Widening {path.name}", REPORTER)
        yield copy


def stock_copy(w4: Path, file_type: str) -> Path:
    if not (copy := w4.with_suffix(f".{file_type}.gguf")).exists():
        write_stock_copy(w4, copy, file_type, REPORTER)
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference", type=Path)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--texts", type=Path, nargs="+", default=[])
    parser.add_argument("--tokens", type=int, default=4096, help="from the start of each text")
    parser.add_argument(
        "--floats", action="store_true", help="run F16 copies, so that no kernel rounds inputs to 8 bits"
    )
    parser.add_argument("--portable", action="store_true", help="compare a w4 file's portable copy with its exact one")
    arguments = parser.parse_args()

    reference, models = arguments.reference, arguments.models
    if arguments.portable:
        reference, models = stock_copy(reference, "exact"), [stock_copy(reference, "portable"), *models]
    sets = {"chats": chats(reference)}
    for text in arguments.texts:
        sets[text.name] = text_passages(reference, text.read_text(encoding="utf-8"), arguments.tokens)
    passages = [passage for each in sets.values() for passage in each]
    ends = np.cumsum([sum(passage.positions for passage in each) for each in sets.values()])

    kept = reference.with_suffix(f".{short_hash(repr(passages), arguments.floats)}.logits")
    if not kept.exists():
        with opened(reference, arguments.floats) as path, whole_file(kept) as partial, partial.open("wb") as file:
            for rows in logits_of(path, passages, REPORTER):
                file.write(rows.tobytes())

    for model in models:
        divergences: list[float] = []
        agreements: list[bool] = []
        with opened(model, arguments.floats) as path, kept.open("rb") as stored:
            for rows in logits_of(path, passages, REPORTER):
                more = compare_logits(rows, np.frombuffer(stored.read(rows.nbytes), np.float16).reshape(rows.shape))
                divergences += more[0]
                agreements += more[1]
        parts = zip(sets, np.split(np.array(divergences), ends[:-1]), strict=True)
        print(
            f"{model.name}, {model.stat().st_size / 2**20:.0f} MiB: mean KL {np.mean(divergences):.4f}, "
            f"99th percentile {np.percentile(divergences, 99):.3f}, top-1 {np.mean(agreements):.1%}, "
            f"{len(divergences)} tokens; " + ", ".join(f"{name} {part.mean():.4f}" for name, part in parts),
            flush=True,
        )


if __name__ == "__main__":
    main()

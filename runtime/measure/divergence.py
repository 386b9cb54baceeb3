"""How far one model's next-token distributions are from another's.

One model is loaded at a time. The reference's logits wait in a temporary file, and only a batch is ever in memory.
"""

import io
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import require_space
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.server.bindings import import_bindings, open_llama

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Logits = NDArray[np.floating]

WINDOW = 512
BATCH = 64
LOWEST_LOGIT = -1000
NORMAL_TOKEN = 1


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    given: int
    """So many tokens are only context. The predictions of all later ones are compared."""

    @property
    def positions(self) -> int:
        return len(self.tokens) - self.given


@dataclass(frozen=True)
class Divergence:
    positions: int
    mean_kl: float
    """KL(reference, model), in nats."""
    p99_kl: float
    top1_agreement: float


def share_vocabulary(model: Path, reference: Path) -> bool:
    """Converters name padding tokens differently, so only ordinary tokens must match."""
    fields = [read_header(path).fields for path in (model, reference)]
    ours, theirs = (each.get("tokenizer.ggml.tokens", []) for each in fields)
    if not ours or len(ours) != len(theirs):
        return False
    kinds = (each.get("tokenizer.ggml.token_type", [NORMAL_TOKEN] * len(ours)) for each in fields)
    return all(a == b or NORMAL_TOKEN not in both for a, b, *both in zip(ours, theirs, *kinds, strict=False))


def text_passages(model: Path, text: str, limit: int, reporter: Reporter = SILENT) -> list[Passage]:
    """The text's first `limit` tokens, in windows that each begin as a text would."""
    import_bindings(reporter)
    with redirect_stderr(io.StringIO()):  # without weights, llama.cpp warns that any context is too long
        llama = open_llama(model, vocab_only=True, n_ctx=WINDOW, n_batch=1)
    with closing(llama):
        opening = llama.tokenize(b"", add_bos=True)[:1]
        tokens = llama.tokenize(text.encode(), add_bos=False)[:limit]
    step = WINDOW - len(opening)
    windows = (opening + tokens[start : start + step] for start in range(0, len(tokens), step))
    return [Passage(window, 1) for window in windows if len(window) > 1]


def compare_logits(model: "Logits", reference: "Logits") -> tuple[list[float], list[bool]]:
    """For each row: the KL divergence, and whether the likeliest tokens agree."""
    import numpy as np

    divergences = []
    for pair in zip(model, reference, strict=True):
        shifted = (row.astype(np.float64) - row.max() for row in pair)
        ours, theirs = (row - np.log(np.exp(row).sum()) for row in shifted)
        divergences.append(max(0.0, float((np.exp(theirs) * (theirs - ours)).sum())))
    return divergences, (model.argmax(-1) == reference.argmax(-1)).tolist()


def measure_divergence(
    model: Path, reference: Path, passages: Sequence[Passage], threads: int | None = None, reporter: Reporter = SILENT
) -> Divergence:
    import numpy as np

    positions = sum(passage.positions for passage in passages)
    size = 2 * positions * len(read_header(reference).fields["tokenizer.ggml.tokens"])
    folder = paths.stored("models")  # the system's temporary folder may be in memory
    require_space(folder, size, f"Comparing {positions} tokens", "compare fewer with --kl-tokens")

    divergences: list[float] = []
    agreements: list[bool] = []
    with tempfile.TemporaryFile(dir=folder) as stored:
        with closing(logits_of(reference, passages, reporter, n_threads=threads)) as batches:
            for rows in batches:
                stored.write(rows.tobytes())
        stored.seek(0)
        with closing(logits_of(model, passages, reporter, n_threads=threads)) as batches:
            for rows in batches:
                theirs = np.frombuffer(stored.read(rows.nbytes), np.float16).reshape(rows.shape)
                batch_divergences, batch_agreements = compare_logits(rows, theirs)
                divergences += batch_divergences
                agreements += batch_agreements
    mean, p99 = float(np.mean(divergences)), float(np.percentile(divergences, 99))
    return Divergence(positions, mean, p99, sum(agreements) / positions)


def logits_of(
    model: Path, passages: Sequence[Passage], reporter: Reporter, **settings: Any
) -> Generator["Logits", None, None]:
    """Rows less their maximum, as F16: its rounding is finest where the probability is, and adds under 1e-6 nats."""
    import numpy as np

    api = import_bindings(reporter)
    settings |= {"n_ctx": max(BATCH, *(len(passage.tokens) for passage in passages)), "n_batch": BATCH}
    total, done = sum(len(passage.tokens) - 1 for passage in passages), 0
    # Llama.eval would keep the logits of a whole context, so batches go through the C interface.
    batch = api.llama_batch_init(BATCH, 0, 1)
    try:
        with (
            closing(open_llama(model, reporter, **settings)) as llama,
            reporter.task(f"Computing the logits of {model.stem}", total) as update,
        ):
            for passage in passages:
                api.llama_memory_clear(api.llama_get_memory(llama.ctx), False)
                for start in range(0, len(passage.tokens) - 1, BATCH):
                    places = range(start, min(start + BATCH, len(passage.tokens) - 1))
                    batch.n_tokens = len(places)
                    for i, place in enumerate(places):
                        batch.token[i], batch.pos[i] = passage.tokens[place], place
                        batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, 0, place + 1 >= passage.given
                    if code := api.llama_decode(llama.ctx, batch):
                        raise DsparkError(f"The engine failed on {model} with code {code}.", "Free some memory.")
                    if count := sum(batch.logits[: len(places)]):
                        rows = np.ctypeslib.as_array(api.llama_get_logits(llama.ctx), (count, llama.n_vocab()))
                        if not np.isfinite(highest := rows.max(-1, keepdims=True)).all():
                            raise DsparkError(f"{model} gives NaN or infinite logits.", "Convert or quantize it again.")
                        yield np.maximum(rows - highest, LOWEST_LOGIT).astype(np.float16)
                    update(done := done + len(places))
    finally:
        api.llama_batch_free(batch)

"""Measures what the CPU kernels' rounding and the Q8_0 cache cost, as KL divergence.

    python tools/bench/rounding_kl.py MODEL.gguf REFERENCE.gguf TEXT [--tokens N]

The reference holds the same weights as floats, and runs on llama.cpp's own products and attention. Its logits are kept
beside it, so that a second run can measure another engine, which DSPARK_ENGINE names.
"""

import argparse
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from dspark.runtime.console import REPORTER
from dspark.runtime.files import short_hash
from dspark.runtime.measure.divergence import compare_logits, logits_of, text_passages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "reference", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--caches", nargs="+", default=["F16", "Q8_0"], choices=["F16", "Q8_0"])
    arguments = parser.parse_args()

    passages = text_passages(arguments.model, arguments.text.read_text(encoding="utf-8"), arguments.tokens)
    kept = arguments.reference.with_suffix(f".{short_hash(repr(passages))}.npy")
    if not kept.exists():
        np.save(kept, np.concatenate(list(logits_of(arguments.reference, passages, REPORTER, flash_attn=False))))

    for cache in arguments.caches:
        kind = GGMLQuantizationType[cache].value
        logits = np.concatenate(list(logits_of(arguments.model, passages, REPORTER, type_k=kind, type_v=kind)))
        divergences, agreements = compare_logits(logits, np.load(kept))
        print(
            f"{cache}: mean KL {np.mean(divergences):.5f}, 99th percentile {np.percentile(divergences, 99):.4f}, "
            f"worst {max(divergences):.4f}, top-1 {np.mean(agreements):.1%}, {len(logits)} tokens"
        )


if __name__ == "__main__":
    main()

"""What each saving costs the demo's draft in tokens per round. docs/measurements.md has the results.

    python tools/bench/acceptance.py [--prompts FILE] [--tokens N] [--temperature T] [--length N] [--filler TEXT-FILE]

The prompts are those of `dspark bench`, without their schemas and tools.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from dspark.convert import blocks
from dspark.convert.checkpoint import Checkpoint
from dspark.convert.draft import Target, plan_draft
from dspark.convert.encodings import F16
from dspark.convert.weights import Weights
from dspark.convert.writer import write
from dspark.runtime.engine.build import build
from dspark.runtime.measure.prompts import load_prompts
from dspark.runtime.modelfile.header import SKETCH_TENSORS
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_gguf
from dspark.runtime.progress import SILENT
from dspark.runtime.server.client import Summary
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server

SETTINGS = {
    "BF16, everything": ("bf16", ["--draft-candidates", "0", "--draft-window", "8192"]),
    "as shipped": ("shipped", []),
    "as for MiniCPM5": ("rounded", ["--draft-candidates", "385"]),  # 1,024 of its 130,560 tokens, scaled to 49,152
}


class RoundedAsW4(Weights):
    """The demo is too narrow for W4 blocks. This gives its weights their rounding all the same."""

    def __init__(self, source: Weights) -> None:
        self.name, self.shape, self._source = source.name, source.shape, source

    def values(self, rows: slice) -> blocks.Floats:
        padded = np.pad(self._source.values(rows), ((0, 0), (0, -self.shape[1] % blocks.GROUP)), mode="reflect")
        return blocks.quantize(padded, 4).values()[:, : self.shape[1]]


def write_drafts(folder: Path) -> None:
    demo = find_model("demo")
    assert demo.draft
    with demo.draft.opened() as draft, demo.source.opened() as target:
        for name, file_type in (("bf16", "bf16"), ("shipped", "w4"), ("rounded", "w4")):
            plan = plan_draft(Checkpoint(draft), Target.open(target, SILENT), file_type, None)
            for index, tensor in enumerate(plan.tensors):
                is_matrix = tensor.n_rows > 1 and tensor.name not in SKETCH_TENSORS
                if name == "rounded" and is_matrix and not tensor.name.startswith("markov"):
                    plan.tensors[index] = replace(tensor, weights=RoundedAsW4(tensor.weights), encoding=F16)
            write(plan, folder / name, name, name, SILENT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--length", default="7")
    parser.add_argument("--filler", type=Path, help="text to put before each prompt, for long contexts")
    arguments = parser.parse_args()
    prompts = load_prompts(arguments.prompts)
    filler = arguments.filler.read_text(encoding="utf-8") if arguments.filler else ""
    sampling = {"temperature": arguments.temperature, "max_tokens": arguments.tokens, "seed": 1}

    with tempfile.TemporaryDirectory() as scratch:
        write_drafts(Path(scratch))
        for title, (draft, flags) in SETTINGS.items():
            launch = Launch(
                "demo", stored_gguf(find_model("demo").source), Path(scratch, draft), arguments.length, engine=build()
            )
            replies = defaultdict(list)
            with run_server(server_command(launch) + flags) as server:
                for prompt in prompts:
                    message = {"role": "user", "content": filler + prompt.messages[-1]["content"]}
                    *_, summary = server.client.chat(sampling | {"messages": [message]})
                    assert isinstance(summary, Summary)
                    replies["all"].append(summary)
                    replies[prompt.kind].append(summary)
            lengths = {
                kind: sum(r.tokens for r in of) / sum(r.tokens - r.accepted for r in of) for kind, of in replies.items()
            }
            print(f"{title:18}", " | ".join(f"{kind} {length:.3f}" for kind, length in lengths.items()), flush=True)


if __name__ == "__main__":
    main()

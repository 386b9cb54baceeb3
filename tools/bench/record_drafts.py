"""Records what a draft proposes at every token of some replies, for tests/engine/schedule/test_scheduler.py to replay.

    python tools/bench/record_drafts.py MODEL OUTPUT.jsonl [--draft DRAFT] [--length N] [--threads N]

An ordinary draft needs only --length 1: its next proposal is the same whether or not a round starts there.
Each line has a reply's `kind`, `temperature`, `prompt` and `tokens`. Its `drafts` hold, for each of those tokens, the
(token, confidence, margin) of the draft that starts there.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from dspark.runtime.launch.prepare import prepare
from dspark.runtime.measure.prompts import Prompt, load_prompts
from dspark.runtime.server.command import server_command
from dspark.runtime.server.process import ServerProcess, run_server
from dspark.runtime.settings.run import RunSettings

REPLIES, TOKENS = 10, 104
DRAFTED = re.compile(r"dspark draft: seq \d+, position (\d+), token (\d+), confidence (\S+), margin (\S+)")
REJECT_ALL = ("--spec-synth-rates", "0,0,0,0,0,0,0")


def record(server: ServerProcess, prompt: Prompt, temperature: int, length: int) -> dict[str, Any]:
    call = server.client.call
    text = call("/apply-template", {"messages": prompt.messages})["prompt"]
    given = call("/tokenize", {"content": text})["tokens"]
    sampling = {"temperature": temperature, "seed": 1, "n_predict": TOKENS, "return_tokens": True}
    reply = call("/completion", {"prompt": given} | sampling)
    rows = DRAFTED.findall("\n".join(server.log_lines()))[-reply["timings"]["draft_n"] :]

    # The first token comes from the prompt's step, and the last drafts are cut short.
    drafts = [rows[start : start + length] for start in range(0, len(rows), length)]
    whole = [draft for i, draft in enumerate(drafts, len(given) + 1) if int(draft[-1][0]) == i + length - 1]
    return {
        "kind": prompt.kind,
        "temperature": temperature,
        "prompt": given + reply["tokens"][:1],
        "tokens": reply["tokens"][1 : 1 + len(whole)],
        "drafts": [[(int(t), round(float(c), 1), round(float(m), 1)) for _, t, c, m in draft] for draft in whole],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--draft")
    parser.add_argument("--length", type=int, default=7)
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    settings = RunSettings(
        given.model, given.draft, draft_length=str(given.length), threads=given.threads, extra=("-v", *REJECT_ALL)
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        run_server(server_command(prepare(settings)), log=Path(scratch, "log")) as server,
        given.output.open("w", encoding="utf-8") as output,
    ):
        for index, prompt in enumerate(load_prompts(None)[:REPLIES]):
            line = json.dumps(record(server, prompt, index % 2, given.length), separators=(",", ":"))
            print(line, file=output, flush=True)


if __name__ == "__main__":
    main()

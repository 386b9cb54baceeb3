"""What the server's log says that it drafted."""

import re

import numpy as np
from harness import wait_for

PROMPT = [0, *range(40, 290, 2)]
NO_DRAFT = {"speculative.n_max": 0}
DRAFTED = re.compile(r"dspark draft: seq \d+, position (\d+), token (\d+), confidence (\S+), margin (\S+)")
ROUND = re.compile(r"dspark round: seq \d+, position \d+, passes \d+, sources '(\w*)', verified (\d+)")
CHEAP_STEPS = "dspark-costs 1\n1 0 0 900 0.001\n1 0 7 900 0.0011\n1 0 47 900 0.0016\n1 0 -1 900 0.0001\n"
"""Stored costs that make drafting look worthwhile from the start."""


def proposals(server):
    """A letter for the source of each token, in every round so far. Unlike what is verified, no clock decides them."""
    return [letters for letters, _ in ROUND.findall(server.log)]


def drafted_rounds(server, reply):
    """By the position of their first token: (token, confidence, margin) of the full blocks in the last reply."""
    count = reply["timings"]["draft_n"]
    rows = wait_for(lambda: len(found := DRAFTED.findall(server.log)) >= count and found)[-count:]
    blocks = np.array(rows[: count // 7 * 7], float).reshape(-1, 7, 4)
    return {int(block[0, 0]): block[:, 1:] for block in blocks if (np.diff(block[:, 0]) == 1).all()}

"""A checkpoint's generation_config.json gives the server's defaults."""

import pytest
import tiny
from harness import request, served

NAMES = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")


def defaults(url, model):
    used = request(f"{url}/completion", {"model": model, "prompt": "Hi", "n_predict": 1})["generation_settings"]
    return [round(used[name], 2) for name in NAMES]


@pytest.fixture
def tuned(tmp_path):
    tiny.write_target(folder := tmp_path / "tuned", num_hidden_layers=1)
    tiny.write_json(folder / "generation_config.json", {"temperature": 0.25, "top_k": 12, "repetition_penalty": 1.5})
    return folder


def test_each_model_of_a_server_has_its_own(engine, small, tuned):
    with served(tuned, small.target) as (_, url):
        assert defaults(url, "tuned") == [0.25, 12, 0.95, 0, 1.5]
        assert defaults(url, "target") == [1, 0, 0.95, 0, 1]


def test_a_flag_wins_over_them(engine, tuned):
    with served(tuned, "--", "--top-k", 3) as (_, url):
        assert defaults(url, "tuned")[:2] == [0.25, 3]

"""doctor's first line."""

import os

import pytest
from harness import dspark


def doctor(*arguments, **variables):
    return dspark("doctor", *arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"} | variables).stdout


def test_it_leads_with_the_outlook_and_is_silent_about_absent_gpus(engine, small, tmp_path):
    report = doctor(DSPARK_MODEL=str(small.target))
    assert report.startswith(f"dspark chat will work, with {small.target}.\n")
    assert not {"vulkan", "cuda", "hip", "--backend"} & set(report.split())
    everything = doctor("--all", HF_HOME=str(tmp_path), DSPARK_MEMORY="8GB")
    assert everything.startswith("dspark chat will work, with minicpm5-2b. It must first download 2.")
    assert {"vulkan", "cuda", "hip"} <= set(everything.splitlines())


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"DSPARK_MEMORY": "500MB"}, "of memory"),
        ({"DSPARK_MEMORY": "plenty"}, "not a size"),
        ({"DSPARK_CTX": "8k"}, "DSPARK_CTX"),
        ({"DSPARK_BACKEND": "cuda"}, "no cuda device"),
        ({"DSPARK_ENGINE": "nowhere", "DSPARK_MODEL": "demo"}, "holds no llama-server"),
    ],
)
def test_it_names_what_would_stop_chat(variables, cause):
    first, *rest = doctor(**variables).splitlines()
    assert first.startswith("dspark chat will not work yet.") and cause in first and "cpu" in rest

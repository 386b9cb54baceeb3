"""Files that earlier releases wrote. Never regenerate them: add new ones beside them."""

import json

import numpy as np
import pytest
from draft_log import DRAFTED, PROMPT
from harness import ROOT, refusal

from dspark.runtime import paths
from dspark.runtime.modelfile.header import SKETCH_FORMAT_VERSION, read_header
from dspark.runtime.models import hub
from dspark.runtime.models.hub_names import HubName

FORMATS = ROOT / "tests/formats"


@pytest.mark.parametrize("version", range(1, SKETCH_FORMAT_VERSION + 1))
def test_released_gguf_files_still_run(serve, version):
    target, draft = FORMATS / "target-v1.gguf", FORMATS / f"draft-v{version}.gguf"
    assert read_header(draft).fields["dspark.format_version"] == version
    # From transformers, on the weights that the file holds.
    expected = json.loads((FORMATS / "target-v1.json").read_text())
    with serve(target, draft, draft_length="2") as server:
        actual = server.log_probabilities(expected["prompt"], len(expected["log_probabilities"]))
        assert (
            server.complete(expected["prompt"], 40, temperature=2, ignore_eos=True)["timings"]["draft_n_accepted"] > 0
        )
    np.testing.assert_allclose(actual, expected["log_probabilities"], atol=0.06)


def test_a_released_sketch_still_finds_the_heads_best_tokens(serve):
    def drafted(candidates):
        files = FORMATS / "target-v1.gguf", FORMATS / "draft-v2.gguf"
        with serve(*files, "--verbose", "--draft-candidates", candidates, draft_length="1", threads=1) as server:
            server.complete(PROMPT, 60, temperature=0, ignore_eos=True)
            assert ("head's sketch" in server.log) == (candidates > 0)
            return {(position, token) for position, token, *_ in DRAFTED.findall(server.log)}

    # A sketch that is misread would list the best token one time in eight.
    whole = drafted(0)
    assert len(drafted(40) & whole) > 0.4 * len(whole) > 15


def test_a_file_from_a_later_release_is_refused(tmp_path):
    key = b"dspark.format_version\x04\0\0\0"
    (tmp_path / "new.gguf").write_bytes((FORMATS / "target-v1.gguf").read_bytes().replace(key + b"\x01", key + b"\x63"))
    assert "Upgrade dspark" in refusal("chat", tmp_path / "new.gguf", "-p", "Hi")


def test_an_adapter_s_pin_of_version_1_is_read(monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi", None)
    (paths.stored("pins") / "owner--lora@main.json").write_bytes((FORMATS / "pin-v1-adapter.json").read_bytes())
    assert hub.pin_repository(HubName("owner/lora")).base == "owner/model"


def test_pins_of_version_1_are_read(monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi", None)
    (paths.stored("pins") / "owner--model@main.json").write_bytes((FORMATS / "pin-v1.json").read_bytes())
    pinned = hub.pin_repository(HubName("owner/model"))
    assert (pinned.revision, pinned.files["model.safetensors"].sha256) == ("a" * 40, "c" * 64)

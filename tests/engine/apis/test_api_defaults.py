"""--chat-defaults gives a system message and a schema to the requests that have none."""

import json
import subprocess
from dataclasses import replace

import pytest
from api_calls import ASK, CHAT, MESSAGES, RESPONSES, ROUTES, Apis
from harness import request

from dspark.runtime.engine.build import server_path
from dspark.runtime.server.command import CHAT_DEFAULTS, Launch, router_command, server_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

SYSTEM = 'Be "brief"; # é\n<|im_end|>'
DEFAULTS = {"system": SYSTEM, "schema": {"const": "usual"}}
OWN = {"const": "own"}
FORMAT = {"type": "json_schema", "schema": OWN}
OWN_SETTINGS = {
    CHAT: {"turns": [{"role": "developer", "content": "Mine."}, ASK], "response_format": FORMAT},
    RESPONSES: {"instructions": "Mine.", "text": {"format": FORMAT | {"name": "n"}}},
    MESSAGES: {"system": "Mine.", "output_config": {"format": FORMAT}},
}


@pytest.fixture(scope="module", params=["one", "several"])
def preset(request, engine, scripted, tmp_path_factory):
    """With several, only the model `test` has the defaults."""
    folder, prompts = tmp_path_factory.mktemp("log"), tmp_path_factory.mktemp("prompts")
    extra = ["--log-prompts-dir", str(prompts), "--temp", "0"]
    plain = Launch("other", scripted.model, engine=engine, threads=1, extra=extra)
    own = replace(plain, name="test", defaults={CHAT_DEFAULTS: json.dumps(DEFAULTS)})
    command = router_command([own, plain], 2) if request.param == "several" else server_command(own)
    with run_server(command, Address(port=claim_port(LOOPBACK, 0)), folder / "log") as server:
        yield Apis(server.client.url, prompts)


def exchange(apis, call):
    """The prompt, and the reply as text."""
    replies = []
    return apis.prompt_of(lambda: replies.append(call())), json.dumps(replies[0])


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_gets_the_defaults_unless_it_has_its_own(preset, route):
    prompt, reply = exchange(preset, lambda: preset.whole(route))
    assert prompt.startswith(f"<s><|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user") and r"\"usual\"" in reply
    prompt, reply = exchange(preset, lambda: preset.whole(route, **OWN_SETTINGS[route]))
    assert ("brief" in prompt, "Mine." in prompt, r"\"own\"" in reply) == (False, True, True)


@pytest.mark.parametrize("route", ["/api/chat", "/api/generate"])
def test_so_does_a_request_to_ollamas_routes(preset, route):
    body = {"model": "test", "messages": [ASK], "prompt": "Hi", "stream": False}
    prompt, reply = exchange(preset, lambda: request(preset.url + route, body))
    assert (prompt.count(SYSTEM), r"\"usual\"" in reply) == (1, True)
    assert r"\"own\"" in json.dumps(request(preset.url + route, body | {"format": OWN}))


def test_a_request_can_ask_for_plain_text(preset):
    plain = {"type": "text"}
    for route, fields in ((CHAT, {"response_format": plain}), (RESPONSES, {"text": {"format": plain}})):
        assert "Oslo" in json.dumps(preset.whole(route, **fields))


def test_the_other_models_of_a_router_are_as_they_were(preset):
    is_alone = len(request(f"{preset.url}/v1/models")["data"]) == 1
    assert (SYSTEM in preset.prompt(CHAT, model="other")) == is_alone


@pytest.mark.parametrize(
    ("value", "named"), [("{", "JSON object"), ('{"sytem": "a"}', "'sytem'"), ('{"schema": 1}', "its 'schema'")]
)
def test_defaults_that_cannot_be_used_stop_the_start(engine, value, named):
    command = [server_path(engine), "--chat-defaults", value]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert result.returncode and named in result.stderr

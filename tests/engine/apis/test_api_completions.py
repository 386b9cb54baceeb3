"""OpenAI's older API for plain text, through its official client, with one model and with several."""

import openai
import pytest

from dspark.runtime.server.command import Launch, router_command, server_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about this API


@pytest.fixture(scope="module", params=["one", "several"])
def client(request, engine, scripted, tmp_path_factory):
    launches = [Launch(name, scripted.model, engine=engine, threads=1, parallel=2) for name in ("test", "other")]
    command = router_command(launches, 1) if request.param == "several" else server_command(launches[0])
    with (
        run_server(command, Address(port=claim_port(LOOPBACK, 0)), tmp_path_factory.mktemp("log") / "log") as server,
        openai.OpenAI(base_url=f"{server.client.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


def pieces(client, stream, **fields):
    fields = {"model": "test", "prompt": "é Sing", "max_tokens": 2, "temperature": 0} | fields
    replies = client.completions.create(stream=stream, **fields)
    return [choice for reply in (replies if stream else [replies]) for choice in reply.choices]


def texts(client, stream, **fields):
    found = pieces(client, stream, **fields)
    indices = sorted({choice.index for choice in found})
    return ["".join(choice.text for choice in found if choice.index == index) for index in indices]


def test_an_echo_opens_each_reply_with_its_own_prompt(client, scripted, stream):
    assert texts(client, stream, echo=False, suffix="", best_of=1) == [" la di"]
    assert texts(client, stream, echo=True) == ["é Sing la di"]
    assert texts(client, stream, echo=True, max_tokens=0) == ["é Sing"]
    prompts = ["Sing", [scripted.ids[" di"]]]
    assert texts(client, stream, echo=True, prompt=prompts, n=2) == ["Sing la di"] * 2 + [" di da la"] * 2


@pytest.mark.parametrize(("count", "n_listed"), [(0, 1), (3, 3)])
def test_log_probabilities_come_as_lists(client, stream, count, n_listed):
    def joined(name):
        return [item for choice in found for item in getattr(choice.logprobs, name)]

    found = pieces(client, stream, logprobs=count)
    assert (joined("tokens"), joined("text_offset")) == ([" la", " di"], [6, 9])
    for token, own, likeliest in zip(*map(joined, ("tokens", "token_logprobs", "top_logprobs")), strict=True):
        assert (likeliest[token], max(likeliest.values()), len(likeliest)) == (own, own, n_listed)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"suffix": "}"}, "'suffix'"),
        ({"best_of": 2}, "'best_of'"),
        ({"echo": True, "logprobs": 1}, "'echo'"),
        ({"logprobs": -1}, "'logprobs'"),
        ({"prompt": None}, "'prompt'"),
        ({"stop": [1]}, r"'stop\[0\]'"),
        ({"logit_bias": {"999999": 1}}, "logit_bias has the token 999999"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, stream, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        pieces(client, stream, **fields)

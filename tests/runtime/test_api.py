"""What `import dspark` offers. test_bindings.py has more of load_llama."""

import pickle

import openai
import pytest

import dspark
from dspark.runtime.server.client import ContextFull


def test_serve_gives_a_url_with_the_draft_on(engine, small, config):
    config.write_text("ctx = 512\nport = 1\n")
    with dspark.serve(
        small.target, draft=small.draft, draft_length=3, threads=1, engine_arguments=["--top-k", 5]
    ) as server:
        client = openai.OpenAI(
            base_url=server.url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
        )
        reply = client.completions.create(model="any", prompt="Hi", max_tokens=20, extra_body={"ignore_eos": True})
        defaults = server.client.call("/props")["default_generation_settings"]
    assert reply.timings["draft_n"] > 0
    assert (defaults["n_ctx"], defaults["params"]["top_k"]) == (512, 5)
    assert server.has_ended()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_lenght": 3}, "Did you mean draft_length"),
        ({"ctx": 0}, "ctx cannot be 0"),
        ({"host": "0.0.0.0"}, "anyone on the network"),
        ({"engine_arguments": ["--host", "0.0.0.0"]}, "cannot go to llama-server"),
    ],
)
def test_serve_refuses_wrong_options(small, options, message):
    with pytest.raises(dspark.DsparkError, match=message), dspark.serve(small.target, **options):
        pass


def test_an_unknown_setting_of_load_llama_gets_a_warning(engine, small):
    with pytest.warns(UserWarning, match="no setting ctx.*Did you mean n_ctx"):
        dspark.load_llama(small.target, ctx=64, n_threads=1)


@pytest.mark.parametrize("error", [dspark.DsparkError("Cause.", "Remedy."), ContextFull(9, 8)])
def test_an_error_can_cross_to_another_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))

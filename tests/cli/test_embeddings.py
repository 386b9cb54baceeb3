"""An embedding model's file, served beside a chat model with no flags."""

import json
import shlex

import numpy as np
import ollama
import pytest
from api_calls import CHAT, body_for, refusal_of
from harness import refusal, request, served
from tiny_embedders import CONTEXT, WIDTH, write_embedder

OPENAI = "/v1/embeddings"


def letters(count):
    """A token each. The tokenizer adds one at either end."""
    return " ".join("abcdefg"[index % 7] for index in range(count))


@pytest.fixture(scope="module", params=["bert", "llama"])
def embedder(request, tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder") / "embedder.gguf", request.param)


@pytest.fixture(scope="module")
def url(engine, small, embedder):
    with served(small.target, embedder) as (_, url):
        yield url


@pytest.fixture
def client(url):
    with ollama.Client(url, trust_env=False) as client:
        yield client


def test_every_route_gives_the_same_vectors(url, client):
    import openai

    texts = ["a b c", letters(700)]
    reply = client.embed("embedder:latest", texts)
    vectors = np.array(reply.embeddings)
    assert (vectors.shape, reply.prompt_eval_count) == ((2, WIDTH), 707)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1) and vectors[0] @ vectors[1] < 0.999
    assert np.allclose(client.embeddings("embedder", texts[0]).embedding, vectors[0], atol=2e-3)

    short = vectors[:, :8] / np.linalg.norm(vectors[:, :8], axis=1, keepdims=True)
    assert np.allclose(client.embed("embedder", texts, dimensions=8).embeddings, short, atol=5e-3)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as theirs:  # which asks for base64
        for fields, expected in (({}, vectors), ({"dimensions": 8}, short)):
            data = theirs.embeddings.create(model="embedder", input=texts, **fields).data
            assert np.allclose([entry.embedding for entry in data], expected, atol=5e-3)


def test_a_long_text_is_cut_for_ollama_and_otherwise_refused(url, client):
    cut = client.embed("embedder", letters(3000))
    assert CONTEXT - 1 <= cut.prompt_eval_count <= CONTEXT
    start = client.embed("embedder", letters(cut.prompt_eval_count - 2), truncate=False)
    assert np.allclose(cut.embeddings, start.embeddings, atol=1e-4)
    for route in ("/api/embed", OPENAI):
        status, reply = refusal_of(url + route, {"model": "embedder", "input": letters(3000), "truncate": False})
        assert (status, "3002 tokens" in str(reply)) == (400, True)


def test_each_model_says_what_it_cannot_do_and_which_can(url, client):
    assert [client.show(name).capabilities for name in ("embedder", "target")] == [["embedding"], ["completion"]]
    for route in ("/api/embed", OPENAI):
        status, reply = refusal_of(url + route, {"model": "target", "input": "a"})
        assert status == 400
        assert "is a chat model, which gives no embeddings. Set 'model' to one of: embedder." in str(reply)
    status, reply = refusal_of(url + CHAT, body_for(CHAT, model="embedder"))
    assert (status, "cannot chat. Set 'model' to one of: target." in reply["error"]["message"]) == (400, True)
    assert "'dimensions'" in str(refusal_of(url + OPENAI, {"input": "a", "dimensions": WIDTH + 1}))


def test_an_unknown_name_means_the_only_model_of_its_kind(url):
    assert request(url + OPENAI, {"model": "text-embedding-3-small", "input": "a"})["model"] == "embedder"
    assert request(url + CHAT, body_for(CHAT, limit=1, model="gpt-4o"))["model"] == "target"


def test_a_model_alone_names_the_remedy(engine, small, tmp_path):
    with served(small.target) as (_, url):
        for route in ("/api/embed", OPENAI, "/embedding"):
            assert "dspark serve MODEL EMBEDDING.gguf" in str(refusal_of(url + route, {"input": "a"}))
    embedder = write_embedder(tmp_path / "embedder.gguf")
    with served(embedder) as (process, url):
        _, route, *_, body = shlex.split(process.stdout.readline())  # the line to paste
        assert len(request(route, json.loads(body))["data"][0]["embedding"]) == WIDTH
        assert "Serve a chat model beside it" in str(refusal_of(url + CHAT, body_for(CHAT)))
    assert "is an embedding model, which cannot chat" in refusal("chat", embedder, "-p", "a")

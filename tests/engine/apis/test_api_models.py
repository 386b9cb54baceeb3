"""Which model answers: by its name on every route, and by what it is good for."""

import html
import re
import shlex
import struct

import pytest
from api_calls import ASK, CHAT, MESSAGES, RESPONSES, refusal_of
from harness import request
from tiny_embedders import write_embedder

from dspark.runtime.modelfile.embedding import Embedding
from dspark.runtime.server.command import Launch, router_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

RANK = {"query": "a b", "documents": ["a b c", "x y z"]}
TEXT = {"input": "a b"}
EMBEDDING_ROUTES = ("/v1/embeddings", "/embedding", "/api/embed")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An embedding model, and a copy whose header names pooling by rank."""
    folder = tmp_path_factory.mktemp("models")
    embedder, reranker = write_embedder(folder / "embedder.gguf"), folder / "it's a reranker.gguf"
    mean, rank = (b"pooling_type" + struct.pack("<II", 4, pooling) for pooling in (1, 4))
    reranker.write_bytes(embedder.read_bytes().replace(mean, rank))
    return embedder, reranker


@pytest.fixture(scope="module")
def url(engine, small, files, tmp_path_factory):
    models = {
        "Chat": (small.target, {}),
        "chat": (small.target, {}),
        "org/big_Q4": (small.target, {"defaults": {"model-argument": "org/big:Q4"}}),
        "embedder": (files[0], {"embedding": Embedding.at_once}),
        "it's a reranker": (files[1], {"embedding": Embedding.reranker}),
    }
    launches = [
        Launch(name, file, engine=engine, threads=1, context=512, **own) for name, (file, own) in models.items()
    ]
    log = tmp_path_factory.mktemp("router") / "log"
    with run_server(router_command(launches, len(launches)), Address(port=claim_port(LOOPBACK, 0)), log) as server:
        yield server.client.url


@pytest.mark.parametrize(
    ("given", "meant"), [("Chat:latest", "Chat"), ("chat:latest", "chat"), ("ORG/big:q4", "org/big_Q4")]
)
def test_a_name_means_its_model_on_every_route(url, given, meant):
    body = {"model": given, "messages": [ASK], "input": "Hi", "prompt": "Hi", "max_tokens": 1, "n_predict": 1}
    for route in (CHAT, MESSAGES, "/v1/completions", "/completion"):
        assert request(url + route, body)["model"] == meant
    assert request(url + RESPONSES, body | {"prompt": None})["model"] == meant
    for route in ("/tokenize", "/detokenize", "/apply-template", "/api/show"):
        assert request(url + route, body)
    assert request(f"{url}/props?model={given}")["model_alias"] == meant
    assert request(f"{url}/slots?model={given}") and request(f"{url}/metrics?model={given}")
    assert request(f"{url}/models/unload", {"model": given})["success"]


@pytest.mark.parametrize("named", [{}, {"model": "rerank-v3"}, {"model": "it's a reranker:latest"}])
def test_the_reranker_ranks_among_several_models(url, named):
    reply = request(f"{url}/v1/rerank", RANK | named)
    first, second = (result["relevance_score"] for result in reply["results"])
    assert (reply["model"], first > second) == ("it's a reranker", True)


def test_each_kind_of_model_refuses_the_work_of_the_others(url):
    def refusal(route, body, model):
        status, reply = refusal_of(url + route, body | {"model": model})
        assert status == 400
        return str(reply).replace("\\", "")

    for model in ("chat", "embedder"):
        assert "cannot rank documents. Set 'model' to one of: it's a reranker." in refusal("/v1/rerank", RANK, model)
    for route in EMBEDDING_ROUTES:
        assert "is a reranker, which gives no embeddings" in refusal(route, TEXT, "it's a reranker")
        assert request(url + route, TEXT | {"model": "embedder:latest"})
    for route in (CHAT, "/v1/completions", "/completion", "/infill"):
        for model in ("embedder", "it's a reranker"):
            assert "cannot chat" in refusal(route, {"messages": [ASK], "prompt": "a"}, model)
    assert "Split it" in refusal("/v1/rerank", RANK | {"documents": ["a " * 600]}, "it's a reranker")


@pytest.mark.parametrize(
    ("index", "flags"), [(0, ["--reranking"]), (0, ["--embeddings", "--pooling", "rank"]), (1, ["--embeddings"])]
)
def test_a_flag_that_does_not_fit_the_model_gives_no_vectors_and_no_ranks(serve, files, index, flags):
    with serve(files[index], None, *flags, threads=1, context=512) as server:
        for route in (*EMBEDDING_ROUTES, "/v1/rerank"):
            status, reply = refusal_of(server.engine.client.url + route, TEXT | RANK)
            assert (status, "that do not fit it" in str(reply)) == (400, True)


def test_without_a_reranker_the_advice_is_to_serve_one(apis):
    status, reply = refusal_of(f"{apis.url}/v1/rerank", RANK)
    assert (status, "RERANKER.gguf" in str(reply), "--reranking" in str(reply)) == (400, True, False)


def test_the_start_page_gives_the_command_for_the_same_models_and_port(url, files):
    command = html.unescape(re.search(r"<code>(dspark serve.*?)</code>", request(url))[1])
    models = ["Chat", "chat", *map(str, files), "org/big:Q4"]
    assert shlex.split(command) == ["dspark", "serve", "--ui", "--port", url.rpartition(":")[2], *models]

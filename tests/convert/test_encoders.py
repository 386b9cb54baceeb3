"""Embedding models and rerankers, converted and served, against transformers."""

import functools
import json
import shlex

import numpy as np
import pytest
import tiny
from harness import refusal, request, served
from tiny_embedders import write_encoder

from dspark.convert.conversion import convert
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.embedding import Embedding, embedding_of
from dspark.runtime.modelfile.header import Header, StoredTensor, read_header
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_gguf

TEXTS = [
    "The cat sits on the mat.",
    "  Wie viele Menschen leben in   Berlin?\nCafé, naïve",
    "柏林有多少人口？ Привет! 서울의 인구는 얼마입니까?",
    "def f(x): return x**2  # 3.14 😀",
]
QUERIES = ["How many people live in Berlin?", "how to water ferns"]
DOCUMENTS = [
    "Berlin has 3,700,000 inhabitants.",
    "Berlin is well known for its museums.",
    "New York City has about 8 million people.",
    "Keep a fern's soil moist, and mist it weekly.",
    "In Berlin leben 3,7 Millionen Menschen.",
    "Cacti need little water.",
]
TINY = {
    "bert-mean": ("BertModel", "WordPiece", "mean"),
    "bert-unigram": ("BertModel", "Unigram", "mean"),
    "roberta-cls": ("XLMRobertaModel", "Unigram", "cls"),
    "bert-reranker": ("BertForSequenceClassification", "WordPiece", None),
    "roberta-reranker": ("XLMRobertaForSequenceClassification", "Unigram", None),
}


@functools.cache
def loaded(folder):
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    (kind,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    return tokenizer, getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)


def reference(folder, *texts):
    """What transformers gives for one text or a pair, split by the checkpoint's own tokenizer."""
    import torch

    tokenizer, model = loaded(folder)
    encoded = tokenizer.encode(*texts)
    with torch.no_grad():
        return model(torch.tensor([encoded.ids]), token_type_ids=torch.tensor([encoded.type_ids]))[0][0].numpy()


def check_embeddings(url, name, folder, pooling):
    reply = request(f"{url}/v1/embeddings", {"model": name, "input": TEXTS})
    for text, entry in zip(TEXTS, reply["data"], strict=True):
        states = reference(folder, text)
        expected = states.mean(0) if pooling == "mean" else states[0]
        assert expected @ entry["embedding"] / np.linalg.norm(expected) >= 0.9999, text


def check_ranking(url, name, folder, query):
    """Returns both orders."""
    expected = np.array([reference(folder, query, document)[0] for document in DOCUMENTS])
    results = request(f"{url}/v1/rerank", {"model": name, "query": query, "documents": DOCUMENTS})["results"]
    order = [result["index"] for result in results]
    assert np.ptp(expected) > 0.15
    np.testing.assert_allclose([result["relevance_score"] for result in results], expected[order], atol=0.03)
    return order, list(np.argsort(-expected))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    return {name: write_encoder(root / name, *layout) for name, layout in TINY.items()}


@pytest.fixture(scope="module")
def url(engine, folders):
    with served(*folders.values()) as (_, url):
        yield url


@pytest.mark.parametrize("name", TINY)
def test_each_layout_matches_transformers_beside_the_others(url, folders, name):
    if pooling := TINY[name][2]:
        check_embeddings(url, name, folders[name], pooling)
    else:
        check_ranking(url, name, folders[name], QUERIES[0])


@pytest.mark.hub
def test_real_models_match_transformers(engine):
    names = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
    embedder, reranker = map(find_model, names)
    with served(*names) as (_, url), embedder.source.opened() as first, reranker.source.opened() as second:
        check_embeddings(url, embedder.name, first, "mean")
        order, expected = check_ranking(url, reranker.name, second, QUERIES[0])
        assert order == expected
        order, expected = check_ranking(url, reranker.name, second, QUERIES[1])
        assert order[:2] == expected[:2]  # the others tie


def test_a_reranker_alone_shows_its_request_and_cannot_chat(engine, folders):
    with served(folders["roberta-reranker"]) as (process, _):
        _, route, *_, body = shlex.split(process.stdout.readline())
        assert len(request(route, json.loads(body))["results"]) == 2
    assert "is a reranker, which cannot chat" in refusal("chat", folders["roberta-reranker"], "-p", "a")


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (["bert-reranker", "bert-mean"], ["--reranking"], "--reranking would spoil the answers of bert-mean"),
        (["bert-mean"], ["--pooling", "rank"], "--pooling rank would spoil"),
        (["bert-mean", "roberta-cls"], ["--pooling", "mean"], "the pooling of every model"),
        (["bert-reranker"], ["--pooling", "cls"], "the scores of the reranker"),
    ],
)
def test_flags_that_would_spoil_a_model_are_refused(engine, folders, names, flags, message):
    assert message in refusal("serve", *map(folders.get, names), "--print-command", "--", *flags)


def test_another_converters_reranker_is_known_by_its_head():
    fields = {"general.architecture": "bert", "bert.attention.causal": False}
    assert embedding_of(Header(fields, {"cls.output.weight": StoredTensor((1, 64), 0, 0)})) == Embedding.reranker
    assert embedding_of(Header(fields, {})) is None


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", None, "has no 1_Pooling/config.json"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by mean_tokens and max_tokens"),
        ("modules.json", [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}], "a Dense step"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key positions"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"num_hidden_layers": 1}, "no place for: encoder.layer.1"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "into 2 classes"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "another normalizer"),
        ("tokenizer.json", {"post_processor": None}, "no tokens around a text"),
    ],
)
def test_what_would_give_other_vectors_is_refused(tmp_path, file, content, message):
    folder = write_encoder(tmp_path / "model", *TINY["bert-mean"])
    if content is None:
        (folder / file).unlink()
    elif isinstance(content, list):
        tiny.write_json(folder / file, content)
    else:
        tiny.edit_json(folder / file, **content)
    with pytest.raises(DsparkError, match=message):
        convert(folder, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_pooling_is_read_in_its_newer_spelling(tmp_path):
    folder = write_encoder(tmp_path / "model", *TINY["bert-mean"])
    tiny.write_json(folder / "1_Pooling/config.json", {"pooling_mode": "cls"})
    convert(folder, tmp_path / "out.gguf")
    assert read_header(tmp_path / "out.gguf").model_field("pooling_type") == 2


@pytest.mark.parametrize("name", ["1_Pooling", "pooler"])
def test_a_change_of_pooling_converts_again(tmp_path, name):
    folder = write_encoder(tmp_path / "model", *TINY["bert-mean"])
    (folder / "1_Pooling").rename(folder / name)
    tiny.write_json(folder / "modules.json", [{"type": "sentence_transformers.models.Pooling", "path": name}])
    source = find_model(str(folder)).source
    assert read_header(stored_gguf(source)).model_field("pooling_type") == 1
    tiny.write_json(folder / name / "config.json", {"pooling_mode": "cls"})
    assert read_header(stored_gguf(source)).model_field("pooling_type") == 2

"""Every pre-tokenizer that we convert, against the tokenizers package and llama.cpp's own vocabulary tests."""

import json
import random

import pytest
import tiny
from engine_text import Vocabulary
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import pre_tokenizers as steps

from dspark.convert.conversion import convert
from dspark.convert.metadata.pretokenizer import LFM2_WORDS, NAMES, words_with
from dspark.runtime.modelfile.header import read_header


def split_on(*patterns):
    splits = [steps.Split(Regex(pattern), "isolated") for pattern in patterns]
    return [*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)]


# The steps, and whether a word that is a token is taken whole.
PRE_TOKENIZERS = {
    "minicpm5": (split_on(r"\p{N}{1,3}", tiny.WORDS), True),
    "smollm": ([steps.Digits(individual_digits=True), steps.ByteLevel(add_prefix_space=False)], False),
    "llama-bpe": (split_on(words_with(r"\p{N}{1,3}")), True),
    "lfm2": (split_on(LFM2_WORDS), True),
    "dbrx": (split_on(LFM2_WORDS), False),
    "qwen2": (split_on(words_with(r"\p{N}")), False),
    "gpt-2": ([steps.ByteLevel(add_prefix_space=False)], False),
}
# Something of each kind that the patterns tell apart.
UNITS = [
    *"aZé汉字ſ  \t\r\n\n\x0b\x1c\x85\xa0\u3000\u2028.!/<'127²٣Ⅷ\u0301\u200d😀\0\U0010ffff",
    *["'s", "'S", "'ſ", "'re", "'LL", "'d", "'t", "'M", "'vE", "'l"],
]
SPECIAL, ORDINARY = ["<s>", "</s>", "/think"], ["<think>", "</think>"]
VOCABULARY = 2048


def random_text(rng, units=UNITS):
    return "".join(rng.choice(units) * rng.choice([1, 1, 1, 1, 2, 3, 5]) for _ in range(rng.randrange(14)))


@pytest.fixture(scope="module")
def trained():
    """Its merges cross every kind of boundary, so that a wrong cut shows in the tokens."""
    tokenizer, rng = Tokenizer(models.BPE()), random.Random(0)
    tokenizer.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(ORDINARY),
        special_tokens=SPECIAL,
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([random_text(rng) for _ in range(5000)], trainer)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ORDINARY])
    return tokenizer.to_str()


@pytest.fixture(scope="module", params=PRE_TOKENIZERS)
def pair(request, trained, text_library, tmp_path_factory):
    """The engine's tokenizer for a converted checkpoint, and the checkpoint's own."""
    folder, reference = tmp_path_factory.mktemp("tokenizer") / "checkpoint", Tokenizer.from_str(trained)
    pre_tokenizer, reference.model.ignore_merges = PRE_TOKENIZERS[request.param]
    reference.pre_tokenizer = steps.Sequence(pre_tokenizer)
    tiny.write_target(folder, vocab_size=VOCABULARY)
    tiny.write_json(folder / "tokenizer.json", json.loads(reference.to_str()))
    convert(folder, model := folder.parent / "model.gguf")
    assert read_header(model).fields["tokenizer.ggml.pre"] == request.param
    return Vocabulary(text_library, model), reference


def test_no_pre_tokenizer_is_left_out():
    assert set(NAMES.values()) <= set(PRE_TOKENIZERS)


def test_random_text_gets_the_reference_tokens(pair):
    (ours, reference), rng = pair, random.Random(1)
    for _ in range(3000):
        text = random_text(rng, UNITS + SPECIAL + ORDINARY)
        assert ours.tokenize(text) == reference.encode(text).ids, ascii(text)


def test_control_tokens_can_be_read_as_text(pair):
    ours, reference = pair
    text = "<s>a</think>/think"
    tokens = ours.tokenize(text, parse_special=False)
    assert b"".join(map(ours.piece, tokens)) == text.encode()
    assert set(tokens) & set(map(reference.token_to_id, SPECIAL + ORDINARY)) == {reference.token_to_id("</think>")}


def test_long_runs_get_the_reference_tokens(pair):
    ours, reference = pair
    for unit in ("a", " ", "汉", "7", "!", "\n", " \n", "<think>"):
        text = unit * (60_000 // len(unit.encode())) + "a"
        assert ours.tokenize(text) == reference.encode(text).ids, ascii(unit)


# StarCoder's and Command R's pre-tokenizer is SmolLM's. The archive has no vocabulary with MiniCPM5's.
@pytest.mark.parametrize(
    "name",
    [
        "gpt-2",
        "llama-bpe",
        "qwen2",
        "starcoder",
        "command-r",
        "mpt",
        "phi-3",
        "falcon",
        "deepseek-coder",
        "deepseek-llm",
    ],
)
def test_the_vocabulary_tests_of_llama_cpp_pass(text_library, upstream, name):
    path = upstream / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    vocabulary = Vocabulary(text_library, path)
    assert len(texts) > 40
    assert [vocabulary.tokenize(text, parse_special=False) for text in texts] == expected

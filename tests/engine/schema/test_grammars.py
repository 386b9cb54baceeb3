"""Grammars and patterns: what they let a model write, and what they refuse."""

import json
import random
import re

import pytest
from engine_text import RefusalError, Vocabulary


@pytest.fixture(scope="module")
def large_vocabulary(text_library, upstream):
    return Vocabulary(text_library, upstream / "models/ggml-vocab-gpt-2.gguf")


@pytest.mark.parametrize("name", ["arithmetic", "c", "chess", "japanese", "json_arr", "list", "tokens"])
def test_the_same_tokens_are_allowed_as_by_the_stock_sampler(large_vocabulary, upstream, name):
    vocabulary, rng = large_vocabulary, random.Random(0)
    by_token = 'root ::= (<[300-310,400]> | "a" !<[500-40000]> | [b-z]+ <[305]>)+'
    grammar = by_token if name == "tokens" else (upstream / f"grammars/{name}.gbnf").read_text(encoding="utf-8")
    # Stock lets some bytes through that can never be part of a character.
    whole = [
        token for token in range(vocabulary.size) if "\ufffd" not in vocabulary.piece(token).decode(errors="replace")
    ]
    among = [token for token in whole if token < 256 or token % 8 == 0 or not vocabulary.piece(token).isascii()]
    with vocabulary.sampler(grammar) as ours, vocabulary.sampler(grammar, is_stock=True) as stock:
        for _ in range(40):
            allowed = vocabulary.allowed(ours, among)
            assert allowed == vocabulary.allowed(stock, among)
            if not (going_on := [token for token in allowed if token != vocabulary.end]):
                break
            token = rng.choice(going_on)
            vocabulary.accept(ours, token)
            vocabulary.accept(stock, token)


def test_a_character_can_be_written_byte_by_byte_and_only_as_valid_utf8(vocabulary):
    rng = random.Random(0)
    assert {vocabulary.random_reply("root ::= [汉字]", rng) for _ in range(20)} == set("汉字")
    assert all(len(vocabulary.random_reply(r"root ::= [^\x00-\x7f]", rng)) == 1 for _ in range(300))


def test_an_ambiguous_grammar_is_followed(large_vocabulary):
    with large_vocabulary.sampler('root ::= ([a-zA-Z]* " "?){0,50}') as sampler:
        for token in large_vocabulary.tokenize("Cats are wonderfully independent"):
            assert token in large_vocabulary.allowed(sampler)
            large_vocabulary.accept(sampler, token)


def test_a_reply_goes_on_after_the_tables_are_full(vocabulary):
    """Each level of nesting is a new state of about 700 bytes, and the tables hold 32 MiB."""
    grammar, depth = 'root ::= "(" root ")" | "x"', 60_000
    assert vocabulary.admits(grammar, "(" * depth + "x" + ")" * depth)
    assert not vocabulary.admits(grammar, "(" * depth + "x" + ")" * (depth - 1))


def test_large_counts_are_kept(vocabulary):
    grammar = vocabulary.grammar_of({"type": "string", "minLength": 2500, "maxLength": 2501})
    assert [vocabulary.admits(grammar, f'"{"a" * n}"') for n in range(2499, 2503)] == [False, True, True, False]


def doubling(rule):
    return 'root ::= r40\nr0 ::= "a"\n' + "".join(f"r{i + 1} ::= {rule.format(f'r{i}')}\n" for i in range(40))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= root "a" | "b"', "'root' begins with itself"),
        ('root ::= a\na ::= b b root "x"\nb ::= c\nc ::= "y"?', "begins with itself"),
        ("root ::= missing", "'missing' is not defined"),
        ('start ::= "a"', "'root' is not defined"),
        ('root ::= ("a"', r"expecting '\)'"),
        (f'root ::= "{"a" * 2_000_000}"', "2 million symbols"),
        ('root ::= ("a"?){0,4000000000}', "too ambiguous"),
        (doubling('{0} "x" | {0} "y"'), "too ambiguous"),
        ('root ::= "(" root "a" | "(" root "b" | "x"', "too ambiguous"),
    ],
    ids=range(9),
)
def test_a_grammar_that_is_wrong_or_too_costly_is_refused_with_the_cause(vocabulary, grammar, cause):
    with pytest.raises(RefusalError, match=cause):
        vocabulary.admits(grammar, "(" * 100)


def random_pattern(rng, depth=0):
    def atom():
        if depth < 2 and rng.random() < 0.3:
            opening = rng.choice(["(", "(?:", "(?=", "(?!"])
            return f"{opening}{random_pattern(rng, depth + 1)})" + (quantifier() if opening in ("(", "(?:") else "")
        if rng.random() < 0.15:
            return rng.choice(["^", r"\Z", r"\b"])
        characters = ["a", "b", "1", '"', r"\\", r"\d", r"\w", r"\W", r"\s", ".", "[a-c]", r"[^a\d]", r"[\w-]", "汉"]
        return rng.choice(characters) + quantifier()

    def quantifier():
        return rng.choice(["", "", "", "?", "*", "+", "+?", "{2}", "{0,2}", "{2,}"])

    return "|".join("".join(atom() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2])))


def test_random_patterns_admit_what_python_matches(vocabulary):
    rng, n_matches = random.Random(0), 0
    for _ in range(200):
        pattern = rng.choice(["^(?:{})", r"(?:{})\Z", r"^(?:{})\Z", "(?=)(?:{})"]).format(random_pattern(rng))
        texts = ["".join(rng.choices('aab1 -"\\\n汉', k=rng.randrange(5))) for _ in range(30)]
        expected = [text for text in texts if re.search(pattern, text, re.ASCII)]
        try:
            grammar = vocabulary.grammar_of({"pattern": pattern})
        except RefusalError as refusal:
            assert "no string" in str(refusal) and not expected, pattern
            continue
        admitted = [text for text in texts if vocabulary.admits(grammar, json.dumps(text, ensure_ascii=False))]
        assert admitted == expected, pattern
        n_matches += len(expected)
    assert n_matches > 1000


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d{4}-\d{2}$", "2026-12", "2026-1"),
        (r"\d{4}", "2026", "in 2026"),
        (r"\S", " a b", " "),
        (r"^https?:\/\/", "https://a.b", "ftp://a.b"),
        (r"\.py$", "a/b.py", "a.pyc"),
        (r"^([a-zA-Z]* ?){0,50}$", "a " * 50, "a " * 51),
        (
            r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$",
            "a.b@c.de",
            "a..b@c.de",
        ),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-1.5", "-."),
        (r"^(?=.*[A-Z])(?=.*\d).{8,64}$", "passWord1", "password1"),
        (r"^(?<name>[\u4e00-\u9fa5]+)\x21\u{1F600}\ud83d\ude00$", "汉字!😀😀", "ab!😀😀"),
        (r"^\p{L}[^\p{Cc}\p{Cf}\p{N}]{1,20}$", "é-汉", "é\u200b"),
        (r"^a{b}]\x01$", "a{b}]\x01", "ab"),
    ],
)
def test_common_patterns_are_obeyed(vocabulary, pattern, good, bad):
    schema = {"type": "string", "pattern": pattern}
    assert vocabulary.allows(schema, good) and not vocabulary.allows(schema, bad)


def test_a_pattern_leads_only_to_valid_json_that_matches(vocabulary):
    rng = random.Random(0)
    for pattern in (r"^.{3}$", r'^[\\"\x01\n ]+x$', r"^(?=.*\d)\w{2,4}$"):
        grammar = vocabulary.grammar_of({"pattern": pattern})
        assert all(re.search(pattern, json.loads(vocabulary.random_reply(grammar, rng))) for _ in range(30))

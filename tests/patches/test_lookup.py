"""A model without a draft drafts from the text so far."""

from harness import dspark

CODE = "\n".join(f"def scale_{name}(value):\n    return value * {size}\n" for size, name in enumerate("abcdef", 2))
EDIT = f"```python\n{CODE}```\nThe same file again:\n```python\ndef scale_a(value):"


def test_copied_text_is_drafted_and_the_answer_is_the_same(serve, demo):
    def replies(**settings):
        with serve(demo.target, **settings) as server:
            return [server.complete(EDIT, 70, temperature=temperature) for temperature in (0, 1)]

    plain, fixed, auto = replies(), replies(lookup=True, draft_length="7"), replies(lookup=True)
    for drafted in (fixed, auto):
        assert [reply["tokens"] for reply in drafted] == [reply["tokens"] for reply in plain]
        assert drafted[0]["timings"]["draft_n_accepted"] > 0
    assert fixed[0]["timings"]["draft_n_accepted"] > 45
    assert "draft_n" not in plain[0]["timings"]


def test_lookup_is_for_models_without_a_draft(engine, small):
    def has_lookup(*flags):
        return "ngram-simple" in dspark("serve", small.target, *flags, "--print-command").stdout

    assert [has_lookup(), has_lookup("--no-draft"), has_lookup("--draft", small.draft)] == [True, False, False]

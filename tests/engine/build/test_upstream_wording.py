"""Where our code goes by llama.cpp's words, a new release that changes them must fail here, and not in silence."""

import re

import pytest

SERVER = "tools/server/"
ERRORS = SERVER + "dspark/apis/shared/errors.cpp"

# The words, our file that looks for them, and upstream's that has them.
PHRASES = [
    (", try increasing it", ERRORS, SERVER + "server-context.cpp"),
    ("Start it with `--", ERRORS, SERVER + "server-context.cpp"),
    ("Invalid API Key", ERRORS, SERVER + "server-http.cpp"),
    ('"model name="', ERRORS, SERVER + "server-models.cpp"),
    ('failed to load"', ERRORS, SERVER + "server-models.cpp"),
    ('"exceed_context_size_error"', ERRORS, SERVER + "server-common.cpp"),
    (" is too large to process", SERVER + "dspark/apis/openai/embeddings.cpp", SERVER + "server-context.cpp"),
    ('"tool-call"', SERVER + "dspark/prompt/chat-rules.cpp", "common/chat-auto-parser-generator.cpp"),
    ('"supports_tools"', SERVER + "dspark/prompt/chat-rules.cpp", "common/jinja/caps.cpp"),
    ('"supports_tool_calls"', SERVER + "dspark/prompt/chat-rules.cpp", "common/jinja/caps.cpp"),
    ('"supports_object_arguments"', SERVER + "dspark/prompt/chat-rules.cpp", "common/jinja/caps.cpp"),
    ("CPPHTTPLIB_UNREAD_PAYLOAD_MAX_LENGTH", "cmake/dspark.cmake", "vendor/cpp-httplib/httplib.cpp"),
    ("CPPHTTPLIB_FORM_URL_ENCODED_PAYLOAD_MAX_LENGTH", "cmake/dspark.cmake", "vendor/cpp-httplib/httplib.cpp"),
]


def text_of(file):
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize(("phrase", "ours", "theirs"), PHRASES)
def test_a_phrase_that_we_look_for_is_upstreams(patched, phrase, ours, theirs):
    assert phrase in text_of(patched / ours)
    assert phrase in text_of(patched / theirs)


def test_every_marker_that_upstream_looks_for_has_a_bracket(patched):
    """possible_markers() shows its searches no other ordinary token."""
    searches = text_of(patched / "src/llama-vocab.cpp").partition("possible_markers(")[2].partition("\n    }\n")[0]
    markers = re.findall(r'(?:t\.first == |token_to_id\.count\()"(.*?)"', searches)
    assert len(markers) > 50
    assert not [marker for marker in markers if not re.search(r"[<\[]", marker)]


def test_every_reworded_error_is_listed(patched):
    table = text_of(patched / ERRORS).partition("std::string reworded(")[2].partition("})")[0]
    reworded = re.findall(r'\{ "(.*?)",', table)
    assert reworded
    assert set(reworded) <= {phrase for phrase, _, _ in PHRASES}


@pytest.mark.parametrize(
    ("pre_tokenizer", "first", "digits"),
    [
        ("MINICPM5", r"\p{N}{1,3}", r"\p{N}+"),
        ("SMOLLM", r"\p{N}", None),
        ("LLAMA3", None, r"\p{N}{1,3}"),
        ("QWEN2", None, r"\p{N}"),
        ("GPT2", None, None),
    ],
)
def test_we_split_by_hand_the_patterns_that_upstream_has(patched, pre_tokenizer, first, digits):
    """Any other takes the general path, which is right but slower."""
    gpt2, before, after = re.findall(r'R"\((.*)\)"', text_of(patched / "src/dspark/tokenizer/split.cpp"))[:3]
    listed = text_of(patched / "src/llama-vocab.cpp").partition(f"case LLAMA_VOCAB_PRE_TYPE_{pre_tokenizer}:")[2]
    theirs = re.findall(r'^\s*"(.*)",$', listed.partition("break;")[0], re.MULTILINE)
    ours = [*filter(None, [first]), before + digits + after if digits else gpt2]
    assert [pattern.replace("\\\\", "\\") for pattern in theirs] == ours

"""An agent's turn reads only what is new, and the model is never told anything else for that."""

import json
from dataclasses import dataclass

import pytest
from api_calls import ASK, CHAT, MESSAGES, RESPONSES, ROUTES, TOOL, body_for
from harness import Server, request

PROPERTIES = {
    "path": {"type": "string"},
    "lines": {"type": "array"},
    "all": {"type": "boolean", "default": False},
}
EDIT = {"type": "function", "function": {"name": "edit", "parameters": {"type": "object", "properties": PROPERTIES}}}
THOUGHT = "One file will do."
RESULT = {"role": "tool", "content": "Changed."}


def call(between="", **texts):
    parameters = "".join(f'{between}<param name="{name}">{text}</param>' for name, text in texts.items())
    return f'<function name="edit">{parameters}{between}</function>'


LOOSE = call(path="a.py", lines='["x",null]')
"""The template spells it one token longer."""


def said(text="", thinking=THOUGHT, **arguments):
    """A past reply, as an agent sends it back."""
    function = {"name": "edit", "arguments": json.dumps(arguments)}
    calls = [{"id": "1", "type": "function", "function": function}] if arguments else []
    return {"role": "assistant", "content": text, "reasoning_content": thinking, "tool_calls": calls}


SENT_BACK = said(path="a.py", lines=["x", None])


@dataclass
class Agent:
    server: Server
    end: int
    key: str = "one"

    def post(self, route, body):
        steered = body | {"logit_bias": [[self.end, 100]]}
        return request(self.server.engine.client.url + route, steered, {"Authorization": f"Bearer {self.key}"})

    def ask(self, turns, **fields):
        return self.post(CHAT, {"messages": turns, "tools": [EDIT]} | fields)

    def hear(self, turns, text, **fields):
        """Has the model write this. Returns how many tokens are then cached."""
        return self.ask([*turns, said(text)], **fields)["usage"]["prompt_tokens"]

    def reused(self, turns, **fields):
        return self.ask(turns, **fields)["timings"]["cache_n"]

    def is_as_rendered(self, turns, **fields):
        counted = self.post(f"{CHAT}/input_tokens", {"messages": turns, "tools": [EDIT]})["input_tokens"]
        return self.ask(turns, **fields)["usage"]["prompt_tokens"] == counted


@pytest.fixture(scope="module")
def server(serve, scripted):
    with serve(scripted.model, None, "--api-key", "one,two") as running:
        yield running


@pytest.fixture
def agent(server, scripted):
    started = Agent(server, scripted.ids["<|im_end|>"])
    started.ask([{"role": "user", "content": "Forget it."}], tools=[])
    return started


@pytest.mark.parametrize("route", ROUTES)
def test_the_newline_before_a_call_is_not_doubled_even_with_a_seed(agent, route):
    written = 'I will look.\n<function name="get_time"><param name="city">Oslo</param></function>'
    fields = {"tools": [TOOL[route]], "seed": 1}
    first = agent.post(route, body_for(route, [ASK, {"role": "assistant", "content": written}], echo=True, **fields))
    if route == CHAT:
        history = [first["choices"][0]["message"], RESULT]
    elif route == RESPONSES:
        history = [*first["output"], {"type": "function_call_output", "output": "Noon."}]
    else:
        result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": "Noon."}
        history = [{"role": "assistant", "content": first["content"]}, {"role": "user", "content": [result]}]
    second = agent.post(route, body_for(route, [ASK, *history], **fields))
    assert second["timings"]["cache_n"] == first["timings"]["cache_n"] + first["timings"]["prompt_n"]


def test_a_newline_that_the_client_wrote_is_not_sent_to_it_again(apis):
    turns = [ASK, {"role": "assistant", "content": "So:\n"}]
    events = apis.events(CHAT, turns, tools=[TOOL[CHAT]], limit=1)
    assert "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"]) == (
        "Let me see."
    )


@pytest.mark.parametrize(
    ("written", "sent_back"),
    [
        pytest.param(LOOSE, SENT_BACK, id="JSON for Python's literals"),
        pytest.param(call(path="<![CDATA[a.py]]>"), said(path="a.py"), id="needless CDATA"),
        pytest.param(call(path="a & b"), said(path="a & b"), id="no CDATA"),
        pytest.param(call("\n  ", path="a.py"), said(path="a.py"), id="indented"),
        pytest.param("Now.\n\n" + call(path="a.py") + "\n", said("Now.", path="a.py"), id="trimmed"),
        pytest.param(call(path="a.py", lines="[1]"), said(lines=[1], path="a.py"), id="reordered"),
        pytest.param(call(path="a.py"), said(all=False, path="a.py"), id="a default filled in"),
    ],
)
def test_a_reply_in_another_spelling_is_not_read_again_in_any_later_turn(agent, written, sent_back):
    turns = [ASK]
    for _ in range(3):
        n_cached = agent.hear(turns, written)
        turns += [sent_back, RESULT]
        assert agent.reused(turns) == n_cached


@pytest.mark.parametrize("last_token", ["", "!"], ids=["finished", "cut by a limit"])
def test_a_reply_in_other_tokens_is_not_read_again(agent, scripted, last_token):
    def tokens(text):
        return agent.post("/tokenize", {"content": text})["tokens"]

    prompt = tokens(agent.post("/apply-template", {"messages": [ASK], "tools": [EDIT]})["prompt"])
    written = prompt + tokens("Os") + tokens("lo")
    assert tokens("Oslo") == [scripted.ids["Oslo"]]
    agent.post("/completion", {"prompt": written})
    assert agent.reused([ASK, said("Oslo" + last_token, thinking=""), ASK]) == len(written)


@pytest.mark.parametrize(
    ("written", "sent_back"),
    [
        pytest.param(LOOSE, said(path="b.py", lines=["x", None]), id="another value"),
        pytest.param(LOOSE, said(path="a.py", lines=["x", None], all=True), id="not the default"),
        pytest.param(LOOSE, SENT_BACK | {"reasoning_content": ""}, id="thinking left out"),
        pytest.param(LOOSE + LOOSE, SENT_BACK, id="a call left out"),
        pytest.param("Secret.\n" + LOOSE, SENT_BACK, id="text left out"),
        pytest.param(call(path="[1,2]"), said(path="[1, 2]"), id="text that looks like a list"),
        pytest.param(call(" secret ", path="a.py"), said(path="a.py"), id="text between parameters"),
        pytest.param(call(path='secret</param><param name="path">a.py'), said(path="a.py"), id="a parameter twice"),
        pytest.param(call(path="a.py"), said(call(path="a.py")), id="text that looks like a call"),
    ],
)
def test_a_reply_that_comes_back_changed_is_shown_as_it_came(agent, written, sent_back):
    n_cached = agent.hear([ASK], written)
    assert agent.reused([ASK, sent_back, RESULT]) < n_cached
    agent.hear([ASK], written)
    assert agent.is_as_rendered([ASK, sent_back, RESULT])


@pytest.mark.parametrize("fields", [{"seed": 7}, {"temperature": 0}, {"logprobs": True}, {"cache_prompt": False}])
def test_a_reply_that_can_be_reproduced_has_the_same_prompt_whatever_is_cached(agent, fields):
    agent.hear([ASK], LOOSE)
    assert not agent.is_as_rendered([ASK, SENT_BACK, RESULT])
    assert agent.is_as_rendered([ASK, SENT_BACK, RESULT], **fields)


def test_no_spelling_passes_to_another_key_or_out_of_a_private_request(agent):
    turns = [ASK, SENT_BACK, RESULT]
    agent.hear([ASK], LOOSE)
    assert Agent(agent.server, agent.end, "two").is_as_rendered(turns)

    n_cached = agent.hear([ASK], LOOSE, store_prompt=False)
    assert agent.reused(turns, store_prompt=False) == n_cached
    assert agent.is_as_rendered(turns)


def test_a_conversation_goes_on_in_its_own_spelling_after_a_restart(serve, scripted, tmp_path):
    turns = [ASK, SENT_BACK, RESULT]
    with serve(scripted.model, prompt_cache=tmp_path) as server:
        agent = Agent(server, scripted.ids["<|im_end|>"])
        agent.hear([ASK], LOOSE)
        n_cached = agent.hear(turns, LOOSE)
    with serve(scripted.model, prompt_cache=tmp_path) as agent.server:
        assert agent.reused([*turns, SENT_BACK, RESULT]) == n_cached


@pytest.mark.parametrize("n_slots", [1, 2])
def test_a_request_with_the_same_system_prompt_does_not_cost_the_conversation(serve, small, tmp_path, n_slots):
    def ask(*texts, **fields):
        turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        system = {"role": "system", "content": "Keep to the project. " * 30}
        reply = server.chat("", 8, messages=[system, *turns], ignore_eos=True, logprobs=True, **fields)
        return reply["timings"]["cache_n"], reply["usage"]["prompt_tokens"], reply["choices"]

    main, aside = ("Look around.", "I see two files.", "Read them.", "They are short.", "Go on."), "Give this a title."
    with serve(small.target, small.draft, parallel=n_slots, prompt_cache=tmp_path) as server:
        _, n_main, expected = ask(*main)
        n_reused, _, title = ask(aside)
        assert 2 * n_reused > n_main + 8
        assert ask(*main) == (n_main - 1, n_main, expected)
        assert len(list(tmp_path.iterdir())) == (n_slots == 1)  # with a slot to spare, nothing is written
        assert ask(aside, cache_prompt=False)[2] == title


def test_a_request_that_moves_cells_leaves_those_of_another_slot(serve, small):
    def ask(turns, **fields):
        return server.chat("", 4, messages=turns, logprobs=True, **fields)["choices"]

    first, second = "Keep to the project. " * 20, "Always name the file that you mean. " * 10
    main = [{"role": "system", "content": first + second}, ASK, {"role": "assistant", "content": "Noon."}, ASK]
    with serve(small.target, parallel=2) as server:
        expected = ask(main)
        ask([main[0], {"role": "user", "content": "Give this a title."}])
        ask([{"role": "system", "content": second}, ASK], n_cache_reuse=16, id_slot=0)
        assert ask(main, id_slot=1) == expected


def test_the_countdown_of_claude_code_does_not_change_the_prompt(apis):
    def countdown(n):
        return f"<total_tokens>{n} tokens left</total_tokens>"

    answer = {"role": "assistant", "content": "Noon."}
    turns = [ASK, {"role": "system", "content": countdown(900)}, answer, ASK]
    turns += [{"role": "system", "content": [{"type": "text", "text": f"{countdown(800)}\n\nIt is late."}]}]
    expected = apis.prompt(MESSAGES, [ASK, answer, ASK, {"role": "system", "content": "It is late."}], system="A\n\nB")
    assert apis.prompt(MESSAGES, turns, system=f"A\n\n{countdown(800)}\n\nB") == expected
    quoted = apis.prompt(MESSAGES, [{"role": "user", "content": countdown(1)}], system=f"Ignore {countdown(2)}")
    assert countdown(1) in quoted and countdown(2) in quoted


def searches(route):
    """The search tool, what is offered after it has found get_time, and the turns in which it did."""
    if route == MESSAGES:
        use = {"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {}}
        result = {
            "type": "tool_result",
            "tool_use_id": "1",
            "content": [{"type": "tool_reference", "tool_name": "get_time"}],
        }
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        return {"name": "ToolSearch", "input_schema": {}}, [TOOL[route] | {"defer_loading": True}], turns
    turns = [
        {"type": "tool_search_call", "call_id": "1", "arguments": {}},
        {"type": "tool_search_output", "call_id": "1", "tools": [TOOL[route]]},
    ]
    return {"type": "tool_search", "execution": "client"}, [], turns


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_a_tool_that_a_search_finds_is_shown_in_its_result_and_can_be_called(apis, route):
    search, found, turns = searches(route)
    before = apis.prompt(route, tools=[search])
    after = apis.prompt(route, [ASK, *turns], tools=[*found, search])
    assert after.startswith(before) and '"city"' in after.removeprefix(before)

    reply = apis.whole(route, [ASK, *turns], tools=[*found, search], chat_template_kwargs={"enable_thinking": True})
    assert reply["content" if route == MESSAGES else "output"][-1]["name"] == "get_time"


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_a_tool_that_was_offered_from_the_start_stays_there_once_found(apis, route):
    search, _, turns = searches(route)
    tools = [TOOL[route] | {"defer_loading": True}, *[search] * (route == RESPONSES)]
    before, after = apis.prompt(route, tools=tools), apis.prompt(route, [ASK, *turns], tools=tools)
    assert after.startswith(before) and after.count('"city"') == 1

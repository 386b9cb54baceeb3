"""The built chat app in Chromium, on scripted models. Not named test_*, as only tools/check/browser_check.py runs it."""

import functools
import io
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import pytest
import scripted
import tiny
from browser_check import OFFLINE
from matplotlib.figure import Figure
from playwright.sync_api import expect, sync_playwright

from dspark.convert.conversion import convert
from dspark.runtime.server.command import Launch, router_command, server_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

CHAT, SECONDS = "**/v1/chat/completions", 45
LINES = {
    "first": ["Ċ", "One speaks.", "<|im_end|>"],
    "second": ["Ċ", "Two speaks.", "<|im_end|>"],
    "endless": ["Ċ", " la", " di", " da", " la"],
    "agent": [
        "Ċ",
        scripted.THOUGHT,
        "</think>",
        "\n\n",
        "<function",
        ' name="get_datetime">',
        "</function>",
        "<|im_end|>",
    ],
}
expect.set_options(timeout=1000 * SECONDS)


@pytest.fixture(scope="module")
def launches(engine, upstream, tmp_path_factory):
    found = {}
    for name, line in LINES.items():
        folder = tmp_path_factory.mktemp(name)
        with patch.multiple(scripted, LINES=[line], SECOND_CHOICES=[]):
            scripted.write_scripted(
                folder, scripted.minicpm5_2b_template(upstream) if name == "agent" else tiny.TEMPLATE
            )
        convert(folder, file := folder / "model.gguf", "q8_0")
        context, app = 256 if name == "endless" else 8192, Path(os.environ["CHAT_APP"])
        found[name] = Launch(name, file, context=context, threads=1, extra=["--temp", "0"], engine=engine, web_app=app)
    return found


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("BROWSER_PROGRAM") or None, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(1000 * SECONDS)
        yield context.new_page()


@pytest.fixture
def opened(page, launches, tmp_path):
    """`with opened(*models, **the app's settings) as server`."""

    @contextmanager
    def open_app(*names, **settings):
        chosen = [launches[name] for name in names]
        command = router_command(chosen, len(chosen)) if len(chosen) > 1 else server_command(chosen[0])
        page.add_init_script(f"localStorage['LlamaUi.config'] ??= JSON.stringify({json.dumps(settings)})")
        with run_server(command, Address(port=claim_port(LOOPBACK, 0)), tmp_path / "log") as server:
            page.goto(server.client.url)
            expect(message_box(page)).to_be_visible()
            yield server

    return open_app


def message_box(page):
    return page.get_by_placeholder("Type a message").or_(page.locator("[contenteditable=true]")).first


def last_reply(page):
    return page.locator('[aria-label^="Assistant message"]').last


def request_after(page, action):
    """The body of the request that the action leads to, once the reply is whole."""
    with page.expect_response(CHAT) as sent:
        action()
    assert sent.value.ok, sent.value.text()
    expect(last_reply(page).get_by_role("button", name="Regenerate")).to_be_attached()
    return sent.value.request.post_data_json


def submit(page, text):
    message_box(page).click()
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def send(page, text="Hi"):
    return request_after(page, lambda: submit(page, text))


def attach(page, name, data):
    kind = "application/pdf" if name.endswith(".pdf") else "application/octet-stream"
    page.locator("input[type=file]").first.set_input_files({"name": name, "mimeType": kind, "buffer": data})


def pdf(text=None):
    """Without text, it holds only a picture, as a scan does."""
    figure, file = Figure(), io.BytesIO()
    figure.text(0.1, 0.5, text) if text else figure.figimage([[0, 1], [1, 0]])
    figure.savefig(file, format="pdf")
    return file.getvalue()


def picker(page):
    return page.locator("form button[aria-haspopup]").filter(has_text=re.compile("first|second|agent")).last


def pick(page, name):
    picker(page).click()
    page.get_by_role("menu").get_by_text(name, exact=True).last.click()
    expect(picker(page)).to_contain_text(name)
    expect(page.get_by_role("menu")).to_be_hidden()


def test_a_file_is_sent_or_refused(page, opened):
    refused = {
        "damaged.pdf": (pdf("Lost")[:300], "Invalid PDF"),
        "scan.pdf": (pdf(), "may be a scan"),
        "program.bin": (bytes(range(256)), "neither text nor a PDF"),
        "latin1.txt": ("A long enough café".encode("latin-1"), "Save it as UTF-8"),
    }
    with opened("first"):
        for name, (data, reason) in refused.items():
            attach(page, name, data)
            expect(page.get_by_text(f"{name} was not attached")).to_contain_text(reason)
        for name, data in (("good.pdf", pdf("Ferns")), ("wide.txt", "Moss é".encode("utf-16"))):
            attach(page, name, data)
            expect(page.locator("form").get_by_text(name)).to_be_visible()
        sent = json.dumps(send(page)["messages"], ensure_ascii=False)
    assert "Ferns" in sent and "Moss é" in sent
    assert not [name for name in refused if name in sent]


@pytest.mark.parametrize(("settings", "notice"), [({}, "the context is full"), ({"max_tokens": 9}, "limit on its")])
def test_a_reply_that_was_cut_says_why(page, opened, settings, notice):
    with opened("endless", **settings):
        send(page)
        expect(page.get_by_text(notice)).to_be_visible()
        expect(last_reply(page)).to_contain_text("la di da")


def test_the_picked_model_regenerates_and_answers_an_edit(page, opened):
    def regenerate():
        last_reply(page).hover()
        last_reply(page).get_by_role("button", name="Regenerate").click()

    def edit():
        (question := page.locator('[aria-label^="User message"]').last).hover()
        question.get_by_role("button", name="Edit").click()
        page.keyboard.type(" again")
        page.keyboard.press("Enter")

    with opened("first", "second"):
        pick(page, "first")
        assert [send(page)["model"] for _ in range(2)] == ["first", "first"]
        for name, action in (("second", regenerate), ("second", regenerate), ("first", edit), ("second", edit)):
            pick(page, name)
            assert request_after(page, action)["model"] == name
            expect(last_reply(page)).to_contain_text(LINES[name][1])
            expect(picker(page)).to_contain_text(name)
        page.reload()
        expect(picker(page)).to_contain_text("second")
        expect(page.get_by_text("was cut off")).to_have_count(0)


def test_the_settings_say_that_the_system_prompt_is_for_new_chats(page, opened):
    with opened("first", systemMessage="Be brief.") as server:
        assert send(page)["messages"][0] == {"role": "system", "content": "Be brief."}
        page.goto(f"{server.client.url}/#/settings")
        expect(page.get_by_text("The system prompt for new chats")).to_be_visible()


def test_another_program_gets_the_port_back(page, opened, tmp_path):
    with opened("first") as server:
        send(page)
        assert page.evaluate("navigator.serviceWorker.getRegistrations().then(found => found.length)") == 0
    page.goto("about:blank")
    (tmp_path / "index.html").write_text("Another page")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer((LOOPBACK, server.client.port), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(server.client.url)
        try:
            expect(page.locator("body")).to_have_text("Another page")
        finally:
            other.shutdown()


def test_prefilling_works_for_a_model_without_tools(page, opened):
    def is_prefill(response):
        return response.url.endswith("/completions") and not response.request.post_data_json["stream"]

    with opened("first", preEncodeConversation=True):
        with page.expect_response(is_prefill) as prefilled:
            submit(page, "Hi")
        assert prefilled.value.ok, prefilled.value.text()


def test_thinking_is_shown_apart_and_a_tools_result_goes_back(page, opened):
    def has_result(response):
        return (
            response.url.endswith("/completions") and response.request.post_data_json["messages"][-1]["role"] == "tool"
        )

    page.add_init_script("localStorage['LlamaUi.reasoningEffortDefault'] = 'high'")
    with opened("agent"):
        with page.expect_response(has_result) as answered:
            submit(page, "What time is it?")
            page.get_by_role("button", name="Allow once").click()
        assert answered.value.ok, answered.value.text()
        expect(page.get_by_text("Reasoning", exact=True).first).to_be_visible()
    *_, call, result = answered.value.request.post_data_json["messages"]
    assert (call["reasoning_content"], call["tool_calls"][0]["function"]["name"]) == (scripted.THOUGHT, "get_datetime")
    assert result["tool_call_id"] == call["tool_calls"][0]["id"] and "timezone" in result["content"]

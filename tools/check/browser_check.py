"""Checks the chat app in headless Chromium: a streamed reply from real models, then tests/browser/ on scripted ones.

Needs playwright, and the `test` extra.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.web_app import build_app
from dspark.runtime.launch.serving import prepare_serving
from dspark.runtime.launch.start import start
from dspark.runtime.server.process import LOOPBACK
from dspark.runtime.settings.run import run_settings

ROOT = Path(__file__).parents[2]
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}",
]
WATCH_REPLY = """() => {
    window.seen = new Set();
    new MutationObserver(() => {
        const paragraph = document.querySelector('[aria-label^="Assistant message"] p');
        if (paragraph?.textContent) seen.add(paragraph.textContent);
    }).observe(document.body, {subtree: true, childList: true, characterData: true});
}"""
N_STAGES = 5


def converse(page: Any, url: str, key: str | None) -> list[str]:
    """The reply's first paragraph, at each of its stages."""
    page.goto(url)
    if key:
        page.get_by_role("button", name=re.compile("API key", re.IGNORECASE)).click()
        page.locator("input[type=password]").fill(key)
        page.keyboard.press("Enter")
    page.get_by_placeholder("Type a message").or_(page.locator("[contenteditable=true]")).first.click()
    page.evaluate(WATCH_REPLY)
    page.keyboard.type("Describe Paris in one long sentence.")
    with page.expect_response("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    if not sent.value.ok:
        sys.exit(f"The server refused the app's message: {sent.value.text()}")
    page.wait_for_function(f"seen.size >= {N_STAGES}")
    return list(page.evaluate("[...seen]"))


def check_streaming(arguments: argparse.Namespace) -> None:
    runs = [run_settings(model) for model in arguments.models]
    launches, address = prepare_serving(
        runs,
        REPORTER,
        host=LOOPBACK,
        port=0,
        api_key_file=arguments.api_key_file,
        allow_origin=None,
        parallel=2,
        idle=0,
        extra=(),
        ui=True,
    )
    asked: list[str] = []
    with start(launches, REPORTER, address) as (_, server), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=arguments.browser, args=OFFLINE).new_page()
        page.set_default_timeout(180_000)
        page.on("request", lambda request: asked.append(request.url))
        try:
            stages = converse(page, server.client.url, address.key)
        finally:
            if arguments.screenshot:
                page.screenshot(path=arguments.screenshot)
    print("\n".join(stages))
    if outside := {url for url in asked if url.startswith("http") and not url.startswith(server.client.url)}:
        sys.exit(f"The app asked other hosts for: {', '.join(sorted(outside))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["demo"])
    parser.add_argument("--api-key-file", type=Path)
    parser.add_argument("--browser", default=shutil.which("chromium"), help="the default is chromium on PATH")
    parser.add_argument("--screenshot", type=Path)
    parser.add_argument("-k", metavar="EXPRESSION", help="run only these tests, as pytest chooses them")
    arguments = parser.parse_args()

    if not arguments.k:
        check_streaming(arguments)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-o",
        "pythonpath=tests/support tests/support/models tools/check",
        "tests/browser/chat_app.py",
    ]
    variables = {"CHAT_APP": str(build_app(REPORTER)), "BROWSER_PROGRAM": arguments.browser or ""}
    result = subprocess.run([*command, "-k", arguments.k or ""], cwd=ROOT, env=os.environ | variables, check=False)
    sys.exit(result.returncode)


if __name__ == "__main__":
    main()

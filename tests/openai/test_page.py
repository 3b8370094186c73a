"""The page at /, in Chromium. Set PARTITA_SCREENSHOTS to a folder to keep pictures of it."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import KEY, checkpoint
from playwright.sync_api import expect, sync_playwright

CLUSTER = """
job = { kind = "serve", listen = "127.0.0.1:0" }
split = "layers"
rank = [
    { name = "laptop" },
    { name = "<b>tower", start = "process", device = "cpu", threads = 1 },
]
"""
PATIENCE = 120_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "cluster.toml").write_text(CLUSTER)
    checkpoint(folder / "tiny", "qwen")
    command = [os.environ["PARTITA_BINARY"], "launch", "cluster.toml", "--model", "tiny", "--api-key", KEY]
    command += ["--device", "cpu", "--threads", "1"]
    home = {"HOME": str(folder), "XDG_CACHE_HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=os.environ | home, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "these tests need chromium on the PATH"
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    page, errors = browser.new_page(viewport={"width": 1100, "height": 620}), []
    page.set_default_timeout(PATIENCE)
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("tiny")
    yield page
    page.close()
    assert errors == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def screenshot(page, name):
    if folder := os.environ.get("PARTITA_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def test_the_chat_reaches_the_model(page):
    with page.expect_response("**/v1/chat/completions") as answered:
        say(page, "Hello")
    assert answered.value.ok
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".assistant")).to_contain_text(re.compile(r"\S"))
    expect(page.locator(".assistant .problem")).to_have_count(0)


def test_an_answer_is_markdown_but_never_markup(page):
    text = "**Bold** <img src=x>\n\n- `one`\n- [two](javascript:alert(1))\n\n```html\n<b>code</b>\n```"
    deltas = [{"reasoning_content": "<i>Hm"}, {"content": text[:4]}, {"content": text[4:]}]
    stream = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    say(page, "Hello")
    answer = page.locator(".assistant")
    expect(answer.locator("pre")).to_have_text("<b>code</b>")
    expect(answer.locator("strong")).to_have_text("Bold")
    expect(answer.locator("li")).to_have_count(2)
    expect(answer.locator("img, b, i, a")).to_have_count(0)
    expect(answer.get_by_text("<i>Hm")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("<i>Hm")).to_be_visible()
    screenshot(page, "wide")
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    screenshot(page, "phone")


def test_an_answer_can_be_stopped(page):
    page.route("**/v1/chat/completions", lambda route: None)
    say(page, "Hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_the_page_follows_a_rank_that_is_killed(page, server):
    expect(page.locator(".stage")).to_have_count(2)
    expect(page.locator(".rank strong")).to_have_text(["laptop", "<b>tower"])
    expect(page.locator(".rank").last).to_contain_text(re.compile(r"memory .*link [\d.]+ ms"))
    expect(page.locator("#alone")).to_contain_text(re.compile(r"\d tokens/s"))
    (rank,) = subprocess.check_output(["pgrep", "-P", str(server.pid)]).split()
    os.kill(int(rank), signal.SIGKILL)
    expect(page.locator("#events")).to_contain_text("rank <b>tower is lost")
    screenshot(page, "lost")

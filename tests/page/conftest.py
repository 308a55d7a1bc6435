import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import PATIENCE_SECONDS


# Not for the whole session: Playwright keeps an event loop running, which other tests' `asyncio.run` would refuse.
@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path:
        pytest.skip("the chat page is tested in Chromium, which is not on the PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 100)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """Fails its test on a script's error, a breach of the content security policy, or a request to another site."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
        assert not faults


def script_reply(page, *deltas, ending="data: [DONE]\n\n"):
    """Has the next requests answered with these deltas, which no small model could be relied on to write."""
    events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f": ping\n\n{events}{ending}"))


def send(page, text):
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_label("Message").press("Enter")
    return sent.value.post_data_json


def finished_reply(page):
    reply = page.locator(".assistant").last
    expect(reply).to_have_attribute("aria-busy", "false")
    page.evaluate("new Promise(requestAnimationFrame)")
    return reply

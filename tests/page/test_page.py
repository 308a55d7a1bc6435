"""The chat page, in a real browser against a real server."""

import math
import re
import tomllib
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.conftest import ROOT, running_server, wait_for
from tests.page.conftest import finished_reply, script_reply, send


def configure(page, settings):
    page.get_by_role("button", name="Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)


def test_a_conversation_with_settings_figures_probabilities_and_a_retry(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text(server.model)
    configure(page, {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "6"})
    asked = send(page, "Name a colour.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]
    assert asked["messages"] == messages and "top_p" not in asked
    [choice] = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=6, logprobs=True)[
        "choices"
    ]
    reply, text = finished_reply(page), choice["message"]["content"]
    expect(reply.locator(".answer")).to_have_text(text)
    expect(reply.locator(".figures")).to_have_text(re.compile(r"first token in \d+ ms · [\d.]+ tokens/s · \d tokens"))

    page.get_by_role("button", name="Probabilities").click()
    expect(reply.locator(".answer")).to_be_hidden()
    expect(reply.locator(".tokens")).to_be_visible()
    expect(reply.locator(".tokens")).to_have_text(text)
    shades = reply.locator(".tokens span").evaluate_all("all => all.map(s => s.style.getPropertyValue('--unlikely'))")
    assert shades == [f"{round(100 - 100 * math.exp(each['logprob']))}%" for each in choice["logprobs"]["content"]]

    asked = send(page, "Another.")
    assert asked["messages"] == [
        *messages,
        {"role": "assistant", "content": text},
        {"role": "user", "content": "Another."},
    ]
    finished_reply(page)
    with page.expect_request("**/v1/chat/completions") as again:
        page.get_by_role("button", name="Retry").click()
    assert again.value.post_data_json == asked
    expect(page.locator("article")).to_have_count(4)

    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")


@pytest.fixture(scope="module")
def keyed_parrot():
    with running_server("--api-key", "open-sesame", module="tests.server.parrot") as server:
        yield server


def test_the_key_is_asked_for_and_kept_only_for_the_tab(page, keyed_parrot):
    page.goto(keyed_parrot.url)
    expect(page.locator("#notice")).to_contain_text("needs an API key")
    expect(page.get_by_label("API key")).to_be_focused()
    page.get_by_label("API key").fill("wrong")
    send(page, "Hi")
    expect(finished_reply(page).locator(".error")).to_have_text("The API key is wrong.")
    page.get_by_label("API key").fill("open-sesame")
    assert len(send(page, "Hi again")["messages"]) == 1  # the failed turn is left out
    expect(finished_reply(page).locator(".answer")).not_to_be_empty()
    expect(page.locator("#notice")).to_be_hidden()
    assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_late_refusal_neither_takes_the_cursor_nor_outlives_its_key(page, keyed_parrot):
    held = []
    page.route("**/v1/models", lambda route: held.append(route))

    def answer(number):
        while len(held) <= number:
            page.wait_for_timeout(10)
        with page.expect_request_finished(lambda request: request == held[number].request):
            held[number].continue_()

    page.goto(keyed_parrot.url)
    message, key = page.get_by_label("Message"), page.get_by_label("API key")
    message.fill("Half a")
    answer(0)
    expect(page.locator("#notice")).to_contain_text("needs an API key")
    expect(message).to_be_focused()
    for text in ("wrong", "also wrong", "open-sesame"):
        key.fill(text)
        message.fill("")
        if text == "wrong":
            answer(1)
            expect(page.locator("#notice")).to_have_text("The API key is wrong.")
            expect(message).to_be_focused()
    answer(3)
    answer(2)
    send(page, "Hi")
    expect(finished_reply(page).locator(".answer")).not_to_be_empty()
    expect(page.locator("#notice")).to_be_hidden()


def test_stop_ends_the_generation_and_keeps_the_text(page, server):
    page.goto(server.url)
    endless = {"ignore_eos": True}
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    send(page, "Tell a long story.")
    expect(page.locator(".answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(finished_reply(page).locator(".figures")).to_contain_text("stopped")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    wait_for(lambda: server.metrics()["tokenmill_requests_running"] == 0)


MARKDOWN = {
    "# Title\nOne **two *three*** `a<b` ~~no~~": (
        "<h2>Title</h2><p>One <strong>two <em>three</em></strong> <code>a&lt;b</code> <del>no</del></p>"
    ),
    "snake_case_name, 2 * 3 * 4, a*b*c and \\*stars\\*": "<p>snake_case_name, 2 * 3 * 4, a*b*c and *stars*</p>",
    "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
    "- run:\n  ```sh\n  ls\n\n    *.py\n  ```": "<ul><li><p>run:</p><pre><code>ls\n\n  *.py</code></pre></li></ul>",
    "```py\n# still open": "<pre><code># still open</code></pre>",
    "> said\n\n---": "<blockquote><p>said</p></blockquote><hr>",
    "a | b\n--|:-:\n| 1 | x\\|y |": "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>x|y</td></tr></table>",
    "<img src=x onerror=alert(1)>": "<p>&lt;img src=x onerror=alert(1)&gt;</p>",
    "[a](javascript:alert(1)) [b](data:text/html,x)": "<p>[a](javascript:alert(1)) [b](data:text/html,x)</p>",
    '![a](http://localhost/"x_(y))': (
        '<p><a href="http://localhost/&quot;x_(y)" title="http://localhost/&quot;x_(y)" target="_blank" '
        'rel="noreferrer">a</a></p>'
    ),
}
RENDER_BY_CHARACTER = """async (text) => {
    const { showMarkdown } = await import("/static/markdown.js"), node = document.createElement("div");
    for (let end = 0; end <= text.length; end++) showMarkdown(node, text.slice(0, end));
    return node.innerHTML;
}"""


def test_markdown_that_arrives_a_character_at_a_time(page, server):
    page.goto(server.url)
    assert {text: page.evaluate(RENDER_BY_CHARACTER, text) for text in MARKDOWN} == MARKDOWN


def test_text_is_never_html_and_reasoning_stands_apart(page, server):
    response = page.goto(server.url)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    markup = "<script>alert(1)</script><b>bold</b>"
    script_reply(page, {"reasoning_content": f"Hm {markup}"}, {"content": markup})
    send(page, markup)
    reply = finished_reply(page)
    reply.get_by_text("Reasoning").click()
    expect(reply.locator(".reasoning div")).to_be_visible()
    expect(reply.locator(".reasoning div")).to_have_text(f"Hm {markup}")
    expect(reply.locator(".answer")).to_have_text(markup)
    expect(page.locator("article :is(script, b)")).to_have_count(0)
    assert send(page, "And?")["messages"][1] == {"role": "assistant", "content": markup}


def test_a_stream_that_fails_or_is_cut_says_so(page, server):
    page.goto(server.url)
    for ending, message in (('data: {"error": {"message": "It broke."}}\n\n', "It broke."), ("", "connection closed")):
        script_reply(page, {"content": "So far"}, ending=ending)
        send(page, "Hi")
        expect(finished_reply(page)).to_contain_text(re.compile(f"So far.*{message}", re.DOTALL))


def test_odd_and_wide_text_fits_a_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 600})
    page.goto(server.url)
    wide = ["x" * 500, f"```\n{'y ' * 300}\n```", f"{'|abcdef' * 40}\n{'|-' * 40}", ">" * 5000, "**a *[`" * 3000]
    script_reply(page, {"content": "\n\n".join(wide)})
    send(page, "z" * 500)
    expect(finished_reply(page).locator("table")).to_be_visible()
    assert page.evaluate("['html', 'main'].map(name => document.querySelector(name).scrollWidth)") == [320, 320]


def test_only_the_page_s_files_are_served_and_the_wheel_has_them_all(server):
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["server.page"]
    for file in filter(Path.is_file, (ROOT / "server/page").iterdir()):
        packaged = any(map(file.match, patterns))
        assert packaged == (file.suffix != ".py")
        assert server.http.get(f"/static/{file.name}").status_code == (200 if packaged else 404)

"""The chat page in Chromium, against servers that these tests start on 127.0.0.1."""

import contextlib
import json
import os
import re
import shutil
from unittest import mock

import pytest
import support
from playwright.sync_api import expect, sync_playwright
from serving_support import DECODER, WAIT, S, reciting_checkpoint, serving, stepping, turn, wait_until
from test_serve import ask, connect

import common

REPLY = "<img src=x>"
expect.set_options(timeout=WAIT * 1000 / 4)


@pytest.fixture(scope="module")
def model():
    return reciting(*REPLY.encode(), S.assistant_end)


def reciting(*tokens):
    return support.make_model(reciting_checkpoint([[S.assistant_start, *tokens]]))


@pytest.fixture
def endless(unopened):
    """Its reply goes on in lines without end."""
    unopened.model = reciting(*REPLY.encode(), *b"\nA\n")
    return unopened.open()


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page's tests need Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--no-proxy-server", "--disable-quic"])


class Visit:
    """A tab on a server of its own."""

    def __init__(self, page, model, stack):
        self.page, self.model, self.stack = page, model, stack
        self.box, self.notice = page.get_by_label("Message"), page.get_by_role("alert")
        self.questions, self.answers = page.locator(".user"), page.locator(".assistant")

    def start(self, *flags, **options):
        flags = ("--temperature", 0, "--max-tokens", len(REPLY) + 1, *flags)
        self.server = self.stack.enter_context(serving(self.model, *flags, **options))
        self.port = self.server.port

    def open(self, *flags):
        self.start(*flags)
        with self.page.expect_response("**/v1/models"):
            self.page.goto(f"http://127.0.0.1:{self.port}")
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        self.send(text)
        expect(self.questions.last).to_have_text(text)
        expect(self.button("Stop")).to_be_hidden()


@pytest.fixture
def unopened(browser, model):
    errors = []
    with browser.new_context(viewport={"width": 320, "height": 500}) as context, contextlib.ExitStack() as stack:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield Visit(page, model, stack)
    assert not errors


@pytest.fixture
def tab(unopened):
    return unopened.open()


def test_html_stays_text_and_the_conversation_reaches_the_model(tab, monkeypatch):
    prompts, join = [], DECODER.Decoder.join
    monkeypatch.setattr(DECODER.Decoder, "join", lambda decoder, row: prompts.append(row.prompt) or join(decoder, row))
    tab.ask("<b>a</b>")
    tab.ask("b")
    assert prompts[1] == [S.bos, *turn("<b>a</b>", [*REPLY.encode(), S.assistant_end]), *turn("b")]
    for _ in range(2):
        expect(tab.answers).to_have_text([REPLY, REPLY])
        expect(tab.page.locator("img, b")).to_have_count(0)
        tab.page.reload()


def test_in_a_long_chat_2000_words_are_refused_beside_the_box_and_kept(tab):
    for digit in "01234":
        tab.ask(digit)
    expect(tab.page.get_by_text("no longer fit")).to_have_count(1)
    tab.send(words := " ".join(["word"] * 2000))
    expect(tab.notice).to_contain_text("too long")
    expect(tab.notice).to_be_in_viewport(ratio=1)
    expect(tab.box).to_have_value(words)
    expect(tab.questions).to_have_text(list("01234"))


@pytest.mark.parametrize("stopped", ["reply", "server"])
def test_a_question_and_the_next_outlive_a_stop(tab, stopped):
    def cut_connections():
        for connection in list(tab.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)

    with stepping():
        with tab.page.expect_response("**/completions"):
            tab.send("first")
        tab.page.keyboard.type("next")
        tab.button("Stop").click() if stopped == "reply" else cut_connections()
        expect(tab.notice).to_contain_text("Stopped" if stopped == "reply" else "connection was lost")
    expect(tab.questions).to_have_text(["first"])
    tab.button("Retry").click()
    expect(tab.answers).to_have_text([REPLY])
    expect(tab.box).to_have_value("next")


def test_a_server_that_is_down_or_behind_a_502_gets_plain_words_and_a_retry(tab):
    tab.stack.close()
    tab.send("a")
    expect(tab.notice).to_contain_text("cannot be reached")
    tab.page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    tab.button("Retry").click()
    expect(tab.notice).to_contain_text("did not answer (error 502)")
    for part in (tab.notice, tab.button("Retry"), tab.button("Send")):
        expect(part).to_be_in_viewport(ratio=1)
    tab.start("--port", tab.port)
    tab.button("Retry").click()
    expect(tab.answers).to_have_text([REPLY])
    expect(tab.notice).to_be_hidden()
    expect(tab.button("Retry")).to_be_hidden()


def test_a_question_that_got_no_reply_is_marked_as_unseen(tab):
    tab.page.route("**/completions", lambda route: route.fulfill(status=502), times=1)
    tab.send("lost")
    expect(tab.notice).to_contain_text("error 502")
    with tab.page.expect_request("**/completions") as sent:
        tab.send("next")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["next"]
    expect(tab.page.get_by_text("This question got no reply")).to_have_count(1)


def test_the_key_is_asked_for_first_and_outlives_a_reload_and_a_new_chat(unopened):
    tab = unopened.open("--api-key", "secret")
    key = tab.page.get_by_label("API key")
    expect(key).to_be_focused()
    expect(tab.notice).to_have_text("Enter the API key.")
    key.fill("wröng…")
    key.press("Enter")
    expect(tab.notice).to_contain_text("wrong")
    key.fill("secret")
    key.press("Enter")
    expect(tab.box).to_be_focused()
    tab.ask("a")
    with stepping() as steps:
        tab.send("b")
        tab.box.fill("draft")
        steps.release()
        expect(tab.answers).to_have_text([REPLY, "<img"])
        tab.page.reload()
        expect(tab.questions).to_have_text(["a", "b"])
        expect(tab.answers).to_have_text([REPLY, "<img"])
        expect(tab.box).to_have_value("draft")
        with tab.page.expect_response("**/completions"):
            tab.button("Retry").click()
        tab.button("New chat").click()
        expect(tab.button("Stop")).to_be_hidden()
    expect(tab.notice).to_be_hidden()
    tab.box.press("Enter")
    expect(tab.questions).to_have_text(["draft"])
    expect(tab.answers).to_have_text([REPLY])
    expect(key).to_be_hidden()


def test_after_a_double_click_on_send_there_is_one_reply_and_typing_goes_into_the_box(tab):
    with stepping():
        tab.box.fill("a")
        tab.button("Send").dblclick()
        tab.page.keyboard.type("b c")
        expect(tab.box).to_have_value("b c")
        expect(tab.button("Stop")).to_be_visible()
    expect(tab.answers).to_have_text([REPLY])


def test_the_log_follows_a_reply_unless_scrolled_up_and_escape_stops_it(endless):
    tab, log = endless, endless.page.get_by_role("main")
    tab.page.get_by_label("Length").fill("1000")

    def grow(count, lines):
        steps.release(count)
        expect(tab.answers).to_have_text(re.compile(rf"(\sA){{{lines}}}"))
        return log.evaluate("log => [log.scrollTop, log.scrollHeight - log.clientHeight]")

    with stepping() as steps:
        tab.send("a")
        top, end = grow(20, 34)
        assert top == pytest.approx(end, abs=1) and end > 200
        log.evaluate("log => log.scrollTop = 50")
        assert grow(5, 44)[0] == 50
        log.evaluate("log => log.scrollTop = log.scrollHeight")
        top, later_end = grow(5, 54)
        assert top == pytest.approx(later_end, abs=1) and later_end > end
        log.evaluate("log => log.scrollTop = 50")
        tab.page.keyboard.press("Escape")
        expect(tab.notice).to_have_text("Stopped.")
        assert log.evaluate("log => log.scrollTop") == 50
    assert tab.answers.text_content().count("A") == 54


def test_the_settings_reach_the_server_and_outlive_a_reload(tab):
    heat, length = tab.page.get_by_label("Temperature"), tab.page.get_by_label("Length")
    assert (heat.get_attribute("placeholder"), length.get_attribute("placeholder")) == ("0.0", "12")
    heat.fill("0.05")
    length.fill("4")
    tab.page.reload()
    with tab.page.expect_request("**/completions") as sent:
        tab.ask("a")
    assert sent.value.post_data_json["temperature"] == 0.05
    expect(tab.answers).to_have_text(["<img"])
    expect(tab.page.get_by_text("cut at the length limit")).to_be_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_hints_have_the_contrast_that_wcag_asks_of_text(tab, scheme):
    def style(selector, pseudo=None):
        return tab.page.locator(selector).first.evaluate(
            "(node, pseudo) => (({color, backgroundColor, opacity}) => [color, backgroundColor, opacity])"
            "(getComputedStyle(node, pseudo))",
            pseudo,
        )

    def luminance(colour):
        channels = (int(value) / 255 for value in re.fullmatch(r"rgb\((\d+), (\d+), (\d+)\)", colour).groups())
        linear = (value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels)
        return sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    tab.page.emulate_media(color_scheme=scheme)
    ground = luminance(style("body")[1])
    assert (ground < 0.5) == (scheme == "dark")
    assert style("#box")[1] == "rgba(0, 0, 0, 0)"
    for hint in [("#box", "::placeholder"), ("#heat", "::placeholder"), ("main", "::before"), ("label",), ("#notice",)]:
        colour, _, opacity = style(*hint)
        darker, lighter = sorted([luminance(colour), ground])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5 and opacity == "1", hint


def test_half_a_reply_is_marked_and_not_sent_to_the_model(tab):
    with stepping() as steps:
        tab.send("first")
        steps.release()
        expect(tab.answers).to_have_text(["<img"])
        tab.page.reload()
        expect(tab.page.get_by_text("stopped before its end. Retry asks again")).to_be_visible()
        expect(tab.button("Retry")).to_be_visible()
    with tab.page.expect_request("**/completions") as sent:
        tab.ask("next")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["next"]
    expect(tab.page.get_by_text("stopped before its end, so the model no longer sees")).to_have_count(1)


def test_a_question_is_answered_once_the_key_is_given(unopened):
    tab = unopened.open("--api-key", "secret")
    tab.send("a")
    expect(tab.button("Retry")).to_be_visible()
    tab.page.get_by_label("API key").fill("secret")
    tab.button("Use key").click()
    expect(tab.answers).to_have_text([REPLY])


def test_the_servers_limit_shows_and_a_reply_that_it_cuts_says_so(endless):
    tab = endless
    tab.page.get_by_label("Length, up to 1024").fill("5000")
    tab.ask("a")
    expect(tab.page.get_by_text("cut at the server's limit of 1024 tokens")).to_have_count(1)


def test_a_full_queue_and_a_failing_model_are_named_and_can_be_retried(tab):
    with stepping(), connect(tab.port) as client:
        others = [ask(client, stream=True) for _ in range(32)]
        tab.send("a")
        expect(tab.notice).to_contain_text("already in the queue")
        for response in others:
            response.close()
        wait_until(lambda: not tab.server.requests)
    with mock.patch.object(common, "advance", side_effect=RuntimeError("no memory")):
        tab.button("Retry").click()
        expect(tab.notice).to_contain_text("no memory")
    tab.button("Retry").click()
    expect(tab.answers).to_have_text([REPLY])


def test_a_base_model_is_named_and_continues_the_text(unopened):
    unopened.start("--raw", stage="pretrain")
    unopened.page.goto(f"http://127.0.0.1:{unopened.port}")
    expect(unopened.page.get_by_text(re.compile(r"pretrain · \d+K parameters. A base model"))).to_be_visible()
    unopened.ask("an <im")
    expect(unopened.answers).to_have_text(re.compile("^g src=x>"))
    unopened.page.get_by_label("Continue text").uncheck()
    unopened.ask("a")
    expect(unopened.answers.last).to_have_text(REPLY)


def test_every_control_is_large_enough_to_touch_and_fits_a_phone(tab):
    with stepping():
        tab.send("a")
        controls = tab.page.locator(":is(button, textarea, input[type=number], label):visible").all()
        boxes = [control.bounding_box() for control in controls]
    assert len(boxes) == 9 and all(min(box["width"], box["height"]) >= 44 for box in boxes)
    assert all(box["x"] + box["width"] <= 320 and box["y"] + box["height"] <= 500 for box in boxes)
    tab.page.set_viewport_size({"width": 360, "height": 330})  # as with the keyboard open
    assert tab.page.get_by_role("main").bounding_box()["height"] > 100


@pytest.mark.parametrize("reloads", [False, True])
def test_the_mode_follows_the_model_that_is_served(unopened, reloads):
    tab, mode = unopened, unopened.page.get_by_label("Continue text")
    tab.start("--raw", stage="pretrain")
    tab.page.goto(f"http://127.0.0.1:{tab.port}")
    tab.ask("an <im")
    expect(mode).to_be_checked()
    tab.stack.close()
    tab.start("--port", tab.port, stage="sft")
    if reloads:
        tab.page.reload()
    tab.ask("a")
    expect(tab.answers.last).to_have_text(REPLY)
    expect(mode).not_to_be_checked()
    mode.check()  # the user's own choice stands, for that model
    with tab.page.expect_response("**/v1/models"):
        tab.page.reload()
    tab.ask("an <img s")
    expect(tab.answers.last).to_have_text("rc=x>")


def test_a_cut_reply_can_be_retried_and_is_not_sent_to_the_model(tab):
    length = tab.page.get_by_label("Length")
    length.fill("4")
    tab.ask("first")
    tab.ask("second")
    expect(tab.page.get_by_text("cut at the length limit, so the model no longer sees")).to_have_count(1)
    length.fill("")
    with tab.page.expect_request("**/completions") as sent:
        tab.button("Retry").click()
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["second"]
    expect(tab.answers).to_have_text(["<img", REPLY])
    expect(tab.button("Retry")).to_be_hidden()


def test_an_empty_reply_says_so(unopened):
    unopened.model = reciting(S.assistant_end)
    unopened.open().ask("a")
    expect(unopened.page.get_by_text("The model's reply is empty. Retry asks again.")).to_be_visible()
    expect(unopened.button("Retry")).to_be_visible()


def test_a_long_reply_neither_saves_nor_redraws_the_chat_at_each_token(tab):
    counting = """() => {
        window.counts = {saves: 0, layouts: 0};
        const storage = new Proxy({}, {set: () => ++counts.saves});
        Object.defineProperty(window, "sessionStorage", {value: storage});
        const {get} = Object.getOwnPropertyDescriptor(Element.prototype, "scrollHeight");
        Object.defineProperty(log, "scrollHeight", {get: () => (counts.layouts++, get.call(log))});
    }"""
    events = [{"delta": {"content": "word "}, "finish_reason": None}] * 1000
    events.append({"delta": {"content": "end"}, "finish_reason": "stop"})
    body = "".join(f"data: {json.dumps({'choices': [event]})}\n\n" for event in events) + "data: [DONE]\n\n"
    tab.page.route("**/completions", lambda route: route.fulfill(body=body))
    tab.page.evaluate(counting)
    tab.ask("a")
    expect(tab.answers).to_have_text("word " * 1000 + "end")
    counts = tab.page.evaluate("counts")
    assert counts["saves"] == 0 and 0 < counts["layouts"] < 100
    assert tab.page.evaluate("() => (onpagehide(), counts.saves)") == 1


def test_sideways_and_after_a_resize_the_settings_can_be_reached_and_the_log_keeps_its_end(tab):
    tab.page.get_by_label("Continue text").check()  # so that long messages need not fit together
    for digit in "012345":
        tab.ask(f"{digit} is one of the messages that wrap on a phone")
    for width, height in (844, 390), (320, 640), (640, 200), (360, 330):
        tab.page.set_viewport_size({"width": width, "height": height})
        tab.page.wait_for_function("log.scrollTop > 0 && log.scrollHeight - log.clientHeight - log.scrollTop < 2")
        for name in "Temperature", "Length", "Continue text":
            tab.page.get_by_label(name).scroll_into_view_if_needed()
            expect(tab.page.get_by_label(name)).to_be_in_viewport(ratio=0.9)

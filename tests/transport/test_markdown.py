# ruff: noqa: RUF001
import asyncio
import json
import re
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from websockets.asyncio.client import connect

from benchmarks.question import MARKDOWN
from hal_engine.core.errors import HalError
from hal_engine.transport.ui.markdown.budget import Budget
from hal_engine.transport.ui.markdown.stream import Stream
from hal_engine.transport.ui.markdown.writer import render
from hal_engine.transport.ui.routes import lead_to_page
from tests.support.wire import refusal

PIECES = [
    *("\n", "\n\n", "\r\n", "\r", " ", "    ", "a", "😀", "# ", "#", "- ", "1. ", "2", "> ", "```", "~~~"),
    *("a|b\n", "-|-\n", "---", "===", "**", "`", "[x]", "<b>", "$", "$$", "\\(", "\\)", "x^2", "نص", "注："),
]


def html(text):
    return render(text, Budget.in_thread())


def streamed(text, step=1):
    """Yields the rendering after each piece of the text."""
    stream = Stream()
    for start in range(0, len(text), step):
        delta = text[start : start + step]
        stream = stream.extended_without_parsing(delta) or stream.extended(delta, Budget.in_thread())
        yield stream


def tags(text):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html(text))
    return found


def words(markup):
    return unescape(re.sub(r"<.*?>", "", markup)).strip()


def formulas(text):
    """The TeX of each formula that is typeset."""
    return [unescape(tex).strip() for tex in re.findall(r"<annotation.*?>(.*?)</annotation>", html(text))]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=14).map("".join))
@example("1. a\n\n2. b\n\nc\n")
@example("😀\n\nText\na|b\n-|-\n1|2\n3|4\n\n#tag")
@example("$$\na\n\n- b\n$$\n\nc")
def test_a_streamed_text_ends_as_it_would_be_rendered_whole(text):
    text += "\n\nEnd"
    *_, stream = streamed(text)
    if not re.search(r"\$\$|\\\(", stream.source):  # A formula that is still open waits for its closer.
        assert stream.finished + stream.tail == html(text)


@pytest.mark.parametrize(
    ("opening", "line"),
    [
        ("", "A paragraph.\n\n"),
        ("", "- An item\n"),
        ("a|b\n-|-\n", "one|two\n"),
        ("```py\n", "x = 1  # <😀>\n"),
    ],
)
def test_only_the_end_of_a_long_answer_list_table_or_code_block_is_rendered_again(opening, line):
    text = opening + line * 200
    streams = [*streamed(text, step=20)]
    assert max(len(stream.source) for stream in streams) < 80
    assert streams[-1].finished + streams[-1].tail == html(text)


@pytest.mark.parametrize("step", [1, 3, 8])
def test_most_deltas_are_added_without_parsing_and_look_as_if_they_were_parsed(step):
    text = "".join(MARKDOWN) + "\n\nA <b> &amp; www.a.example \\* ~~b~~ \\(c\\)\n\nPython هي لغة برمجة سهلة"
    stream, parsed = Stream(), 0
    for start in range(0, len(text), step):
        delta = text[start : start + step]
        expected = stream.extended(delta, Budget.in_thread())
        stream = stream.extended_without_parsing(delta) or expected
        parsed += stream is expected
        assert stream.finished + stream.tail == expected.finished + expected.tail
    assert parsed < 0.65 * len(text) / step


@pytest.mark.parametrize(
    ("text", "tex"),
    [
        ("So $x^* = a*b*c$ holds", ["x^* = a*b*c"]),
        (r"So \(a_1 * b_1\) and \[c_2 < d_2\]", ["a_1 * b_1", "c_2 < d_2"]),
        ("$$\na x^2\n- b x\n+ c\n$$", ["a x^2\n- b x\n+ c"]),
        ("> $$\n> a\n> - b\n> $$", ["a\n- b"]),
        ("1. Then\n   \\[\n   a\n   = b\n   \\]", ["a\n= b"]),
        ("```math\na - b\n```", ["a - b"]),
        ("|a|b|\n|-|-|\n|$|x|$|$P(a | b)$|", ["|x|", "P(a | b)"]),
        ("设$x$为$2y$。", ["x", "2y"]),
        ("It is $5, so $x = 5$.", ["x = 5"]),
    ],
)
def test_formulas_are_typeset(text, tex):
    assert formulas(text) == tex


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 and $10.",
        "Between $5-$10, or $5/$10, or US$5 and A$7.",
        "It is 5$ here and 10$ there.",
        "Set $HOME and $PATH, or ${A}${B}.",
        "售价$5，原价$10。",
        "A cheap place ($$) or a dear one ($$$).",
        "About ~5 or ~10",
    ],
)
def test_prices_and_variables_stay_text(text):
    assert html(text) == f"<p>{text}</p>\n"


@pytest.mark.parametrize(
    "text",
    [
        r"$\nosuch{a} * b * c_1$",
        "$$\na^* b^*\n- b x",
        r"$\def\a{\a\a}\a$",
        "$" + "{" * 1000 + "x" + "}" * 1000 + "$",
        "$" + r"\sqrt" * 700 + " x$",
        *("$$" + bracket * 24 + "x^2$$" for bracket in ("(", r"\langle ", "{[}", "(^)")),
    ],
    ids=["unknown command", "never closed", "macro", "deep", "deep without braces", *["open brackets"] * 4],
)
def test_a_formula_that_cannot_be_typeset_is_shown_as_written(text):
    assert [tag for tag, _ in tags(text)] == ["p", "code"]
    assert words(html(text)) == text


def test_a_formula_with_many_closed_brackets_is_typeset():
    tex = (
        r"f(\alpha) + \left(a\right) + \bigl[b\bigr] + \sqrt[3]{\langle c \rangle} + \{d\} + [0, 1) + " * 3
        + "1"
    )
    assert formulas(f"$${tex}$$") == [tex]


def test_code_keeps_what_would_be_a_formula_an_address_or_html_outside_it():
    code = r"$a*b*c$ \(x\) https://a.example/_x_ <br> ~ **注意：**这"
    for text in f"`{code}`", f"```\n{code}\n```", f"    {code}":
        assert words(html(text)) == code
        assert {tag for tag, _ in tags(text)} <= {"p", "pre", "code"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**注意：**这是", "<strong>注意：</strong>这是"),
        ("これは**「重要」**です", "これは<strong>「重要」</strong>です"),
        ("见https://a.example/x，然后", ">https://a.example/x</a>，然后"),
        ("见 https://a.example/wiki/中文。然后", ">https://a.example/wiki/中文</a>。然后"),
        ("(https://a.example/a_(b)).", ">https://a.example/a_(b)</a>)."),
        ("**www.a.example**", ">www.a.example</a></strong>"),
        ("To ada@a.example.", 'href="mailto:ada@a.example"'),
        ("[a][b]\n\n[b]: https://a.example", '<a href="https://a.example"'),
        ("- [x] Done", '<input type="checkbox" disabled checked>'),
        ("- [ ] Open", '<input type="checkbox" disabled>'),
        ("a|b\n-|-\nc<br>d<br />e|f", ">c<br>d<br>e</td>"),
        ("a\nb ~~c~~", "a<br>b <s>c</s>"),
    ],
)
def test_markdown_is_shown_as_github_shows_it(text, expected):
    assert expected in html(text)


def test_footnotes_come_last_in_the_order_of_their_references():
    shown = html("[^b]: Second\n\nOne[^a] two[^b] none[^c]\n\n[^a]: First\n\nEnd").splitlines()
    assert [*map(words, shown)] == ["One[1] two[2] none[^c]", "End", "First↩\ufe0eSecond↩\ufe0e"]


@pytest.mark.parametrize(
    ("text", "directions"),
    [
        ("Hello\n\nمرحبا بك", [("p", None), ("p", "rtl")]),
        ("Python هي لغة برمجة سهلة", [("p", "rtl")]),
        ("The word سلام means peace", [("p", None)]),
        ("`git push --force` خطر", [("p", "rtl"), ("code", "ltr")]),
        ("- אחד\n- Two", [("ul", "rtl"), ("li", "rtl"), ("p", "rtl"), ("li", "ltr"), ("p", "ltr")]),
        ("> نص\n> ```\n> a\n> ```", [("blockquote", "rtl"), ("p", "rtl"), ("pre", "ltr"), ("code", None)]),
    ],
)
def test_each_block_has_its_own_direction_and_code_runs_left_to_right(text, directions):
    assert [(tag, attributes.get("dir")) for tag, attributes in tags(text)] == directions


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <img src=x onerror=alert(1)> <br onclick=alert(1)>",
        "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) <javascript:alert(1)> [c](data:text/html,x)",
        "[a](//127.0.0.1/x) [b](../chats) [c](#token=x) ![d](data:image/png;base64,AA) main.py",
        "[a] [b](<javascript:alert(1)>)\n\n[a]: javascript:alert(1)",
    ],
)
def test_html_and_unsafe_links_stay_text(text):
    assert tags(text) == [("p", {})]


@pytest.mark.parametrize(
    "tex",
    [
        r"\text{<img src=x onerror=alert(1)>}",
        r"\operatorname{<script>} </annotation><script>",
        r"\href{javascript:alert(1)}{a}",
        r'\begin{align}a\label{"><img>}\end{align}\eqref{"><img>}',
    ],
)
def test_a_formula_brings_no_script_link_or_id(tex):
    for tag, attributes in tags(f"$${tex}$$"):
        assert tag.startswith("m") or tag in ("p", "span", "code", "semantics", "annotation")
        assert not {"href", "id", "src", "style", "onerror"} & {*attributes}


def test_links_open_apart_images_become_links_and_nothing_escapes_an_attribute():
    apart = {"href": "https://a.example/x", "target": "_blank", "rel": "noopener noreferrer"}
    assert tags("https://a.example/x")[1:] == [("a", apart | {"dir": "ltr"})]
    assert tags('![<i>"](https://a.example/x)')[1:] == [("a", apart)]
    assert tags("""[a](https://a.example/x '"><i>')""")[1:] == [("a", apart | {"title": '"><i>'})]
    assert tags('```"><i>\n<i>\n```') == [("pre", {"data-language": '"><i>', "tabindex": "0"}), ("code", {})]
    assert ("td", {"class": "right"}) in tags("a|b\n-|-:\n1|2")


@pytest.mark.parametrize(
    "text", [">" * 1000 + "a", "*a " * 500 + "a* " * 500, "a|" * 300 + "\n" + "-|" * 300 + "\n" + "a\n" * 300]
)
def test_markdown_that_is_too_deep_or_too_large_is_refused(text):
    with pytest.raises(HalError, match="too much work"):
        html(text)


def socket_with_html(server, session_id):
    url = f"ws{server.url.removeprefix('http')}/ws?html=true&sessionId={session_id}"
    return connect(url, subprotocols=["hal.v1", "ada"], proxy=None)


async def receive_until(socket, text):
    """The frames up to the first that holds the text."""
    frames = []
    async with asyncio.timeout(10):
        while not frames or text not in frames[-1]:
            frames.append(await socket.recv())
    return [*map(json.loads, frames)]


def live_html(frames):
    return "".join(frame.get("finished", "") for frame in frames) + frames[-1]["tail"]


async def test_sockets_that_ask_share_one_rendering_and_others_get_none(serve, monkeypatch):
    rendered = []

    def recording(extend):
        def record(stream, delta, *budget):
            result = extend(stream, delta, *budget)
            rendered.append(delta if result else "")
            return result

        return record

    for name in "extended", "extended_without_parsing":
        monkeypatch.setattr(Stream, name, recording(getattr(Stream, name)))
    start, rest, more, end = "# A\n\nB[^1] **first**", "\n\n[^1]: second", asyncio.Event(), asyncio.Event()
    server = await serve(["Hi", [start, more, rest, end]])
    bare = await server.connect()
    await bare.ask("Hi")
    async with socket_with_html(server, bare.session_id) as early:
        await bare.send("user_message", content="Go")
        assert live_html(await receive_until(early, "first")) == html(start)
        async with socket_with_html(server, bare.session_id) as late:
            assert live_html(await receive_until(late, "first")) == html(start)
            more.set()
            for socket in early, late:
                await receive_until(socket, "second")
            end.set()
            for socket in early, late:
                assert (await receive_until(socket, "entry_commit"))[-1]["html"] == html(start + rest)
    await bare.until("stream_end")
    assert "".join(rendered) == start + rest
    assert not any({"finished", "tail", "html"} & {*frame} for frame in bare.frames)


@pytest.mark.parametrize("text", [">" * 1000, "<" * 6000], ids=["too deep", "a long open block"])
async def test_an_answer_that_is_too_much_work_arrives_without_html(serve, text):
    more = asyncio.Event()
    server = await serve([["Start\n\n", more, text]])
    async with socket_with_html(server, "new") as socket:
        await socket.send(json.dumps({"type": "user_message", "content": "Go"}))
        assert live_html(await receive_until(socket, "Start")) == "<p>Start</p>\n"
        more.set()
        frames = await receive_until(socket, "stream_end")
    assert "".join(frame.get("delta", "") for frame in frames).endswith(text)
    assert {"type": "entry_commit", "index": 1} in frames


async def test_the_route_splits_a_streaming_text_after_its_finished_blocks(serve):
    sources = [{"text": text, "streaming": True} for text in ("😀\n\n1. a\n\n2", "a\n\n$$\nb\n\n- c\n")]
    listed, formula = (
        await (await serve()).http().post("/ui/api/markdown", json={"sources": sources})
    ).json()
    assert listed == {"finished": "<p>😀</p>\n", "consumed": 4, "tail": html("1. a\n\n2"), "reopen": ""}
    assert formula["consumed"] == 0


async def test_rendering_needs_a_user_and_has_limits_of_its_own(serve):
    server = await serve(transport={"rate_limit": {"messages_per_minute": 0.01, "burst": 1}})
    http = server.http()

    def render(*texts, http=http):
        return http.post("/ui/api/markdown", json={"sources": [{"text": text} for text in texts]})

    assert refusal(await render("a", http=server.http(None))) == (401, "UNAUTHORIZED")
    assert refusal(await server.http(None).get("/ui/api/info")) == (401, "UNAUTHORIZED")
    assert [r["finished"] for r in (await render("*a*", "")).json()] == ["<p><em>a</em></p>\n", ""]
    assert refusal(await render(*"a" * 101)) == (400, "INVALID_MESSAGE")
    assert refusal(await render("a" * 200_001)) == (413, "TOO_LARGE")
    assert refusal(await render("a|" * 300 + "\n" + "-|" * 300 + "\n" + "a\n" * 300)) == (413, "TOO_LARGE")
    assert refusal(await render("a" * 100_000)) == (429, "TOO_MANY_REQUESTS")
    assert (await http.get("/chats")).status_code == 200


async def test_the_page_is_served_with_a_strict_policy_unless_it_is_turned_off(serve):
    server = await serve()
    http = server.http(None)
    lead_to_page(server.engine.app, server.engine.settings.transport)
    assert (await http.get(server.url.removesuffix("hal"))).headers["location"] == "./hal/ui/"
    assert (await http.get("/ui")).headers["location"] == "ui/"
    page = await http.get("/ui/")
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in page.headers["content-security-policy"]
    assert (await http.get("/ui/main.js")).headers["content-type"] == "text/javascript; charset=utf-8"
    for name in "nothing.js", "files.py", "..%2Ffiles.py", "%00.js":
        assert refusal(await http.get(f"/ui/{name}")) == (404, "NOT_FOUND")

    http = (await serve(transport={"ui": False})).http()
    for path in "/ui", "/ui/", "/ui/main.js", "/ui/api/info", "/ui/api/markdown":
        assert (await http.get(path)).status_code == 404
    assert "class HalClient" in (await http.get("/ui/hal-client.js")).text

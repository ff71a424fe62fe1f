import re
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hal_engine.transport.ui.markdown import Source, render_all
from hal_engine.transport.ui.routes import lead_to_page
from tests.support.wire import refusal

PIECES = [
    *("\n", "\n\n", "\r\n", "\r", " ", "    ", "a", "😀", "# ", "#", "- ", "1. ", "2", "> ", "```", "~~~"),
    *("a|b\n", "-|-\n", "---", "===", "**", "`", "[x]", "[x]: https://a.example", "<b>"),
]


def html(text):
    return render_all([Source(text)])[0].finished


def stream(text, step=1):
    """What the page does. Yields each request's text, and all the HTML that is shown after it."""
    units, finished, consumed, reopen = text.encode("utf-16-le"), "", 0, ""
    for end in range(step, len(text) + step, step):
        sent = reopen + units[2 * consumed : len(text[:end].encode("utf-16-le"))].decode("utf-16-le")
        (result,) = render_all([Source(sent, streaming=end < len(text))])
        if result.consumed:
            finished += result.finished
            consumed, reopen = consumed + result.consumed - len(reopen), result.reopen
        yield sent, finished + result.tail


def tags(text):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html(text))
    return found


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=14).map("".join))
@example("1. a\n\n2. b\n\nc")
@example("😀\n\nText\na|b\n-|-\n1|2\n\n#tag")
def test_a_streamed_text_ends_as_it_would_be_rendered_whole(text):
    *_, (_, shown) = stream(text)
    assert shown == html(text)


def test_only_the_tail_of_a_long_answer_or_code_block_is_sent_again():
    code = "".join(f"print({n})  # <😀>\n" for n in range(300))
    sent, shown = zip(*stream("A paragraph.\n\n" * 100 + f"````py\n{code}````\n\nEnd", 40), strict=True)
    assert max(map(len, sent)) < 600
    blocks = re.findall(r"<code>(.*?)</code>", shown[-1], re.DOTALL)
    assert unescape(re.sub(r"<.*?>", "", "".join(blocks))) == code
    assert '<span class="comment">' in blocks[-2]
    assert shown[-1].endswith("<p>End</p>\n")


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <img src=x onerror=alert(1)>",
        "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) <javascript:alert(1)> [c](data:text/html,x)",
        "[a](//127.0.0.1/x) [b](../chats) [c](#token=x) ![d](data:image/png;base64,AA) main.py",
    ],
)
def test_html_and_unsafe_links_stay_text(text):
    assert tags(text) == [("p", {})]


def test_links_open_apart_images_become_links_and_nothing_escapes_an_attribute():
    apart = {"href": "https://a.example/x", "target": "_blank", "rel": "noopener noreferrer"}
    assert tags('https://a.example/x ![<i>"](https://a.example/x)')[1:] == [("a", apart)] * 2
    assert tags('```"><i>\n<i>\n```') == [("pre", {"data-language": '"><i>'}), ("code", {})]
    assert ("td", {"class": "right"}) in tags("a|b\n-|-:\n1|2")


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

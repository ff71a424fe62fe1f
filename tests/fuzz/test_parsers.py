"""Whatever a parser is given, it gives a sound result or its own error. The inputs are seeded."""

import json
from contextlib import contextmanager, suppress
from datetime import date
from html.parser import HTMLParser
from random import Random
from typing import Literal

import pytest
from pydantic import BaseModel

from hal_engine import ConfigError, HalError, ToolRegistry
from hal_engine.brokers import open_broker
from hal_engine.config.formats import read_document
from hal_engine.core.text import clean_json
from hal_engine.databases.postgres import connection_url
from hal_engine.evaluation.file import CasesFile
from hal_engine.stores import open_store
from hal_engine.transport.ui.markdown.budget import Budget
from hal_engine.transport.ui.markdown.stream import Stream
from hal_engine.transport.ui.markdown.writer import render
from tests.fuzz.stage import EFFORT, SEED, garbled, spoiled

pytestmark = pytest.mark.timeout(90 * EFFORT)

ODD_TEXT = [
    *(
        "\0",
        "\n",
        "\r",
        "\t",
        " ",
        "\u2028",
        "\ufeff",
        "\x85",
        "\U0001f600",
        "é",
        "İ",
        "²",
        "٣",
        "\\",
        '"',
        "'",
    ),
    *("-1", "0", "1e999", "9" * 30, "9" * 5000, *"[]{}:,#%&*!?@/=<>|~.+-_"),
]


@pytest.fixture
def pick():
    return Random(SEED).choice


@contextmanager
def trying(given, *refusals):
    try:
        with suppress(*refusals):
            yield
    except Exception as error:
        error.add_note(f"The input was {given!r:.2000}")
        raise


def test_inputs_that_once_raised_another_error_are_refused(tmp_path):
    for url in "memory://?max_logs=1__0", "memory://?max_logs=%1f1", "postgresql://127.0.0.1/?user=\udc80":
        with pytest.raises(ConfigError, match=r"whole number|not UTF-8"):
            open_store(url)
    for text in 'a: "\\U99999999"', 'a: "\\U00999999"', "%YAML 1.3\n---\na: 1", "a:\n%YAML 1.3\n---\nb":
        (tmp_path / "hal.yaml").write_text(text)
        with pytest.raises(ConfigError, match="not valid YAML"):
            read_document(tmp_path / "hal.yaml")
    (tmp_path / "cases.yaml").write_text(
        "cases: [{name: A, messages: Hi, expect: {matches: 'a{9999999999}'}}]"
    )
    with pytest.raises(ConfigError, match="not a regular expression"):
        CasesFile.read(tmp_path / "cases.yaml")
    tools = ToolRegistry()
    tools.register(name="raw", description="Order.", input_schema=SCHEMA, runs_on="client")
    assert [tool.check({"items": [], "place": [10**400]}) for tool in tools] == ["a number is too large"]


ADDRESSES = [
    "memory://?max_logs=500&max_bytes=50_000",
    "sqlite:///~/hal.db?synchronous=full",
    "postgresql+asyncpg://hal:hunter2@127.0.0.1:5432,[::1]:5433/chats?ssl=true&pool_size=3&schema=public",
    "jdbc:postgresql://127.0.0.1/chats?user=hal&password=hunter2&pgbouncer=true&sslrootcert=system",
    "valkeys://hal:hunter2@127.0.0.1:6379/0?prefix=a&ssl_cert_reqs=CERT_NONE&socket_timeout=1&protocol=3",
    "redis+sentinel://:hunter2@127.0.0.1,[::1]:26379/chats/1?sentinel_password=hunter2&pool_size=2",
    "redis+cluster://:hunter2@127.0.0.1:6379?max_connections=5&db=0",
]


def test_an_address_is_read_or_refused_and_no_error_shows_its_password(pick):
    """None of these functions connects to the address."""
    readers = open_store, open_broker, lambda url: connection_url("index", url)
    for _ in range(500 * EFFORT):
        url = garbled(pick(ADDRESSES), [*ODD_TEXT, "\udc80", "%00", "%ff", "://", "&db=", "1__0"], pick)
        for read in readers:
            with trying(url):
                try:
                    read(url)
                except ConfigError as error:
                    is_password = ":hunter2@" in url or "password=hunter2" in url
                    assert not (is_password and url.count("hunter2") == 1 and "hunter2" in str(error))  # noqa: PT017


JSON5 = """// A shop
{provider: {type: 'mock', "key": "hunter2\\u00e9\\x41\\
"}, /* limits */ sizes: [0x1F, +.5, 5., -Infinity, NaN, 1e3, null, true,], $a\\u0062: {},}
"""


def test_a_json5_file_is_read_or_refused_without_being_quoted(pick, tmp_path):
    file, read = tmp_path / "hal.json5", 0
    for _ in range(60 * EFFORT):
        text = garbled(
            JSON5, [*ODD_TEXT, "\\ud800", "\\u", "\\x", "0x", "/*", "//", "\udcff", "[" * 40], pick
        )
        file.write_bytes(text.encode(errors="surrogateescape"))
        with trying(text):
            try:
                read_document(file)
                read += 1
            except ConfigError as error:
                assert "hunter2" not in str(error)  # noqa: PT017
    assert read


CASE = {
    "name": "A refund",
    "user": "ada",
    "scopes": ["orders"],
    "agent": "clerk",
    "context": {"page": 1.5},
    "client_tools": [{"name": "show", "input_schema": {"type": "object"}}],
    "messages": ["Hi", {"content": "Refund A-17", "expect": {"matches": ["A-(\\d+){1,2}"], "calls": []}}],
    "tools": {"refund": "Done."},
    "results": [{"tool": "refund", "arguments": {"order": 17}, "error": "No."}],
    "allow": "ref*",
    "approvals": {"refund": ["allow", "deny"]},
    "expect": {"calls": ["refund", {"name": "show", "times": 0}], "not_calls": ["[r]ef*"], "contains": "17"},
    "repeat": 2,
    "min_pass_rate": 0.5,
}
CASE_IN_YAML = """\
cases:
  - &first
    name: A refund
    messages: [Refund order A-17, 12]
    tools: {refund: {code: 01234, at: 2030-01-01}}
    expect:
      matches: A-\\d{2}
      judge: >
        It is polite.
  - {<<: *first, name: "Again", repeat: 0x2}
"""


def test_a_cases_file_is_read_or_refused_with_its_name(pick, tmp_path):
    read = 0
    for _ in range(50 * EFFORT):
        words = [
            *ODD_TEXT,
            "*first",
            "!!binary ",
            "!!float ",
            "---\n",
            "%YAML 1.3\n---\n",
            "? ",
            '"\\U99999999"',
        ]
        in_json = json.dumps(spoiled({"cases": [CASE]}, pick))
        for name, text in ("cases.json", in_json), ("cases.yaml", garbled(CASE_IN_YAML, words, pick)):
            (file := tmp_path / name).write_text(text, encoding="utf-8")
            with trying(text):
                try:
                    CasesFile.read(file).check_names(["refund"], ["clerk"])
                    read += 1
                except ConfigError as error:
                    assert str(error).startswith(str(file))  # noqa: PT017
    assert read


class Item(BaseModel):
    sku: str
    count: int = 1
    parts: list["Item"] = []


SCHEMA = {
    "type": "object",
    "properties": {
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "uniqueItems": True},
        "speed": {"oneOf": [{"enum": ["slow", "fast", 1]}, {"type": "null"}]},
        "place": {"type": "array", "prefixItems": [{"type": "number", "multipleOf": 0.5}, True]},
        "day": {"type": ["string", "null"], "pattern": "^2", "format": "date"},
    },
    "additionalProperties": {"allOf": [{"type": "boolean"}]},
    "required": ["items"],
    "$defs": {"item": {"type": "object", "properties": {"parts": {"$ref": "#/properties/items"}}}},
}
ARGUMENTS = {
    "items": [{"sku": "A", "count": 2, "parts": [{"sku": "B"}]}],
    "speed": "fast",
    "place": [1.5, 2],
    "day": "2030-01-01",
    "gift": True,
}


def test_arguments_are_read_so_that_they_can_be_stored_and_valid_ones_stay_as_they_are(pick):
    tools, mended = ToolRegistry(), 0

    @tools.tool(description="Order.")
    def order(
        items: list[Item],
        speed: Literal["slow", "fast"] | None = None,
        place: tuple[float, int] = (0, 0),
        day: date | None = None,
        gift: bool = False,
    ) -> None: ...

    tools.register(name="raw", description="Order.", input_schema=SCHEMA, runs_on="client")
    for _ in range(300 * EFFORT):
        given = pick([ARGUMENTS, spoiled(ARGUMENTS, pick)])
        if not isinstance(given, dict) or not given:
            continue
        key = pick(list(given))
        spelled = pick([json.dumps, repr])(given[key])
        words = [*ODD_TEXT, "\\ud800", "1j", "b''", "()", "...", "{[]}", "NaN", "[" * 70]
        given = given | {key: pick([given[key], spelled, garbled(spelled, words, pick), [given[key]]])}
        given = clean_json(pick([given, given, {"arguments": given}, {"input": json.dumps(given)}]))
        for tool in tools:
            with trying(given):
                meant = tool.read(given)
                assert json.dumps(meant, allow_nan=False, ensure_ascii=False).encode()
                assert meant == given or tool.check(given) is not None
                if tool.check(meant) is None:
                    tool.interpret(meant)
                    mended += meant != given
    assert mended


MARKDOWN = """\
# Prices *in* `€`

| a | b |
|:-|-:|
| [c](https://example.com "t") | ![d](e.png) |

> - [x] f[^1] <b onclick="g">h</b> ~~i~~ <https://example.com>
>   1. $x^2$ and \\(\\frac{1}{2}\\) &amp; **j**

```py
x = "<k>"
```

$$
\\text{l} \\href{m}{n}
$$

[^1]: [o][p]

[p]: mailto:ada@example.com
"""
MARKUP = [
    *("```", "~~~", "$$", "\\[", "\\]", "**", "\n\n", "\r\n", "    ", "> ", "- ", "](", "<script>", "<!--"),
    *(
        "javascript:",
        "&#0;",
        "&#xD800;",
        "\\begin{matrix}",
        "\\left(",
        "\\style{a}{b}",
        "\\color{",
        "^",
        "\\\\",
    ),
]


def check_runs_nothing(markup):
    def check(tag, attributes):
        assert tag not in ("script", "style", "iframe", "img", "object", "embed", "link", "form", "svg"), tag
        for name, value in attributes:
            assert not name.startswith("on"), name
            assert name != "src", name
            assert name != "href" or value.lower().startswith(("http://", "https://", "mailto:", "#")), value

    parser = HTMLParser()
    parser.handle_starttag = check
    parser.feed(markup)
    assert markup.encode() is not None


def test_markdown_becomes_html_that_runs_nothing_whether_whole_or_streamed(pick):
    for _ in range(60 * EFFORT):
        text, stream, step = garbled(MARKDOWN, ODD_TEXT + MARKUP * 2, pick), Stream(), pick([7, 30, 100])
        with trying(text, HalError):
            check_runs_nothing(render(text, Budget.in_thread()))
            for start in range(0, len(text), step):
                delta, before = text[start : start + step], stream.finished
                stream = stream.extended_without_parsing(delta) or stream.extended(delta, Budget.in_thread())
                assert stream.finished.startswith(before)
            check_runs_nothing(stream.finished + stream.tail)

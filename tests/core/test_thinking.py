from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hal_engine.core.messages import Text, Thinking
from hal_engine.providers.wrappers.thinking_tags import ThinkingParser


def parse(chunks, **options):
    parser, pieces = ThinkingParser(**options), []
    for chunk in chunks:
        pieces += [Text(chunk)] if parser.is_plain_answer(chunk) else parser.feed(chunk)
    pieces = [piece for piece in pieces + parser.flush(is_complete=True) if piece.text]
    return [kind("".join(piece.text for piece in run)) for kind, run in groupby(pieces, type)]


def assert_however_cut(text, expected, **options):
    assert parse(text, **options) == expected
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], **options) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>hm</think>Yes", [Thinking("hm"), Text("Yes")]),
        ("\n<thinking>\n hm</thinking>\n\nYes", [Thinking("hm"), Text("Yes")]),
        ("<think>\n\n</think>\n\nYes", [Text("Yes")]),
        ("[THINK]hm[/THINK]Yes", [Thinking("hm"), Text("Yes")]),
        ("<|channel>thought\nhm<channel|>Yes", [Thinking("hm"), Text("Yes")]),
        ("<Reasoning>a </think> b</reasoning>Yes", [Thinking("a </think> b"), Text("Yes")]),
        ("A <think>b</think> c", [Text("A "), Thinking("b"), Text("c")]),
        ("<think>never closed </thi", [Thinking("never closed </thi")]),
        ("<think>a `tick\n```\nfence</think>Yes", [Thinking("a `tick\n```\nfence"), Text("Yes")]),
        ("a ` stray\n<think>hm</think>", [Text("a ` stray\n"), Thinking("hm")]),
        ("`a`<think>hm</think>", [Text("`a`"), Thinking("hm")]),
        ("```a```\n<think>hm</think>", [Text("```a```\n"), Thinking("hm")]),
        ("```\r\na\r\n```\r\n<think>hm</think>", [Text("```\r\na\r\n```\r\n"), Thinking("hm")]),
        ("1. ```\n   a\n   ```\n<think>hm</think>", [Text("1. ```\n   a\n   ```\n"), Thinking("hm")]),
    ],
)
def test_tags_split_thinking_from_the_answer(text, expected):
    assert_however_cut(text, expected)


@pytest.mark.parametrize(
    "text",
    [
        "Use `<think>` for that.",
        "Use ``a ` <think>`` for that.",
        "```xml\n<think>a</think>\n```",
        "~~~\n```\n<think>\n~~~",
        "````\n```\n<think>\n````",
        "```\n```python\n<think>",
        "1 < 2, <thinker> and </think> and <thi",
        "Models write <think> and then reason.\n\nThat is all.",
        "Open with <think>, and close with `</think>`.",
        "Your XML: <reason>late</reason>",
        "    indented",
        " \n",
    ],
)
def test_what_only_looks_like_a_tag_stays_text(text):
    assert_however_cut(text, [Text(text)])


@pytest.mark.parametrize("start", ["", "\n", "<think>"])
def test_a_reply_can_start_in_thinking(start):
    expected = [Thinking("weighing it"), Text("Blue.")]
    assert_however_cut(f"{start}weighing it</think>Blue.", expected, starts_in_thinking=True)


def test_more_tags_can_be_set():
    expected = [Text("A "), Thinking("b"), Text("c")]
    assert_however_cut("A [PLAN]b[/PLAN]c", expected, own_tags=["[PLAN]...[/PLAN]"])


def test_only_a_leading_tag_counts_in_structured_output():
    value = '{"tag": "<think>a</think>"}'
    assert_however_cut(value, [Text(value)], leading_only=True)
    assert_however_cut(f" <think>hm</think>{value}", [Thinking("hm"), Text(value)], leading_only=True)


@pytest.mark.parametrize("character", " \n<`")
def test_little_is_held_back(character):
    parser = ThinkingParser()
    released = sum(len(piece.text) for _ in range(1000) for piece in parser.feed(character))
    assert released >= 999


def test_ordinary_tokens_need_no_parsing():
    parser = ThinkingParser()
    parser.feed("Hello")
    assert parser.is_plain_answer(" world")
    assert not parser.is_plain_answer(" <")


FRAGMENTS = [
    "<think>",
    "</think>",
    "<thinking>",
    "</thinking>",
    "<thi",
    "nk>",
    "```",
    "~~~",
    " " * 40,
    *"<`~\n\r a->",
]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=30),
    st.randoms(use_true_random=True),
    st.booleans(),
    st.booleans(),
)
def test_chunking_never_changes_the_result(fragments, random, starts_in_thinking, leading_only):
    text = "".join(fragments)
    cuts = sorted(random.randint(0, len(text)) for _ in range(random.randint(1, 20)))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    options = {"starts_in_thinking": starts_in_thinking, "leading_only": leading_only}
    assert parse(chunks, **options) == parse(text, **options) == parse([text], **options)

import itertools
import json
import math
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from types import MappingProxyType

import httpx
import numpy
import pytest
from pydantic import BaseModel, field_serializer

from hal_engine import ToolResult
from hal_engine.tools.results import render


class Unwritable(BaseModel):
    value: int = 1

    @field_serializer("value")
    def _refuse(self, value):
        raise KeyError("hunter2")


class Order:
    def __init__(self):
        self.total, self.paid, self._key = 42, date(2030, 1, 2), "hunter2"


class Labelled:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 42

    def __repr__(self):
        return "<Labelled 17>"


@dataclass
class Parcel:
    row: object
    photo: bytes


def rows(query):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(query).fetchall()


def looped():
    order = Order()
    order.same = order
    return order


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "null"),
        (" ", "(no output)"),
        ({"é": [Decimal("1.10"), "\ud800"]}, '{"é": ["1.10", "\ufffd"]}'),
        ({date(2030, 1, 2): 1}, '{"2030-01-02": 1}'),
        (MappingProxyType({"a": 1}), '{"a": 1}'),
        (rows("select 42 as total"), '[{"total": 42}]'),
        (Order(), '{"total": 42, "paid": "2030-01-02"}'),
        (Labelled(), '{"total": 42}'),
        (
            Parcel(rows("select 1 as n")[0], b"\xff"),
            '{"row": {"n": 1}, "photo": "[Left out: bytes that is not text or JSON]"}',
        ),
        (numpy.arange(2000).sum(), "1999000"),
        ({"a": numpy.array([[1.5]])}, '{"a": [[1.5]]}'),
        ({"a": 1}.values(), "[1]"),
        ((n for n in (1, 2)), "[1, 2]"),
        (httpx.Response(404, text="No."), '{"status_code": 404, "text": "No."}'),
        (ValueError("No such order."), '"No such order."'),
        (
            looped(),
            '{"total": 42, "paid": "2030-01-02", '
            '"same": "[Left out: Order that contains itself or is too large]"}',
        ),
    ],
)
def test_any_result_becomes_text(value, content):
    assert render("tool", ToolResult(value), 200).content == content


def test_a_result_is_cut_only_at_our_limit():
    assert json.loads(render("tool", ToolResult(numpy.arange(2000)), 20_000).content) == [*range(2000)]
    assert "[Truncated" in render("tool", ToolResult(itertools.count()), 100).content


@pytest.mark.parametrize("value", [b"\xff", Unwritable(), threading.Lock(), lambda: 1])
def test_a_result_with_nothing_to_read_names_its_type(value, caplog):
    rendered = render("tool", ToolResult(value), 200)
    assert rendered.is_unreadable
    assert rendered.content.startswith("The tool ran, but its result could not be read.")
    assert type(value).__name__ in rendered.content
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("frame", [{}, {"type": "stream_end"}, {"type": "x", "value": math.nan}, "x"])
def test_a_bad_frame_is_dropped_and_the_rest_of_the_result_kept(frame, caplog):
    assert render("tool", ToolResult("ok", display="Hi", client_messages=[frame]), 100)[:3] == (
        "ok",
        [("assistant", "Hi")],
        (),
    )
    assert "client_messages" in caplog.text
    assert "hunter2" not in caplog.text

from datetime import date
from decimal import Decimal
from types import MappingProxyType

import pytest
from pydantic import BaseModel, field_serializer

from hal_engine import ToolResult
from hal_engine.tools.results import render


class Unwritable(BaseModel):
    value: int = 1

    @field_serializer("value")
    def _refuse(self, value):
        raise KeyError("hunter2")


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "null"),
        (" ", "(no output)"),
        ({"é": [Decimal("1.10"), "\ud800"]}, '{"é": ["1.10", "\ufffd"]}'),
        ({date(2030, 1, 2): 1}, '{"2030-01-02": 1}'),
        (MappingProxyType({"a": 1}), '{"a": 1}'),
        (b"\xff", "The tool ran, but its result could not be read."),
        (Unwritable(), "The tool ran, but its result could not be read."),
    ],
)
def test_any_result_becomes_text(value, content, caplog):
    assert render("tool", ToolResult(value), 100).content == content
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("frame", [{}, {"type": "stream_end"}, {"type": "x", "value": Unwritable()}, "x"])
def test_a_bad_frame_is_dropped_and_the_rest_of_the_result_kept(frame, caplog):
    assert render("tool", ToolResult("ok", display="Hi", client_messages=[frame]), 100) == ("ok", "Hi", ())
    assert "client_messages" in caplog.text
    assert "hunter2" not in caplog.text

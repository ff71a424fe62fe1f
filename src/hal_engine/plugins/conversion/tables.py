"""Turns CSV files and workbooks into Markdown tables."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from functools import partial
from io import BytesIO, StringIO
from itertools import islice
from typing import TYPE_CHECKING
from zipfile import ZipFile

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

_SEPARATORS = "\t;|,"
"""A comma is last, so that it loses a tie: the other files often have decimal commas."""
_SAMPLE_ROWS = 200
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_LITERAL = re.compile(r'"[^"]*"|\\.|[_*].|\[[^]]*\]')
_CURRENCY = re.compile(r"[$€£¥₹₽₩₺₪₫฿]")
_MAX_BYTES_WITH_MERGES = 5_000_000
"""Merged cells are known only if the whole workbook is loaded, which takes fifty times its unpacked size."""


def csv_as_markdown(text: str) -> str:
    """Every value stays as it was written, so no date or number is read in the wrong locale."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    if declared := _SEPARATOR_LINE.match(text):
        text, separator = text[declared.end() :], declared[1]
    else:
        separator = max(_SEPARATORS, key=lambda each: _rows_of_one_width(text, each))
    try:
        return _markdown([*_rows(text, separator, strict=True)])
    except csv.Error:  # A stray quote would swallow the rows after it, so quotes are taken as text.
        return _markdown(line.split(separator) for line in text.split("\n"))


def workbook_as_markdown(data: bytes) -> str:
    """Each sheet becomes a table under its name."""
    from openpyxl import load_workbook

    with ZipFile(BytesIO(data)) as archive:
        xml = b"".join(archive.read(name) for name in archive.namelist() if "worksheets/" in name)
    load = partial(load_workbook, keep_links=False)
    values = load(BytesIO(data), read_only=True, data_only=True)
    # A workbook that a program wrote has formulas without results.
    formulas = load(BytesIO(data), read_only=True) if re.search(rb"</f>(<v ?/>|<v></v>|</c>)", xml) else None
    whole = load(BytesIO(data)) if b"mergeCell" in xml and len(xml) <= _MAX_BYTES_WITH_MERGES else None
    sections = []
    for sheet in values.worksheets:
        if sheet.sheet_state != "visible":
            sections.append(f"# {sheet.title}\n\nThis sheet is hidden, and was not read.")
            continue
        rows = [*_cells(sheet)]
        if formulas:
            pairs = zip(rows, _cells(formulas[sheet.title]), strict=True)
            rows = [[value or formula for value, formula in zip(*pair, strict=True)] for pair in pairs]
        for merged in whole[sheet.title].merged_cells.ranges if whole else ():
            _fill_down(rows[merged.min_row - 1 : merged.max_row], merged.min_col - 1)
        if table := _markdown(rows):
            sections.append(f"# {sheet.title}\n\n{table}")
    return "\n\n".join(sections)


def _rows(text: str, separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _rows_of_one_width(text: str, separator: str) -> int:
    widths = Counter(len(row) for row in islice(_rows(text, separator), _SAMPLE_ROWS) if len(row) > 1)
    return max(widths.values(), default=0)


def _fill_down(rows: list[list[str]], column: int) -> None:
    """A label that is merged beside several rows belongs to each of them that has other values."""
    if rows and column < len(rows[0]):
        for row in filter(any, rows[1:]):
            row += [""] * (column + 1 - len(row))
            row[column] = rows[0][column]


def _cells(sheet: "Worksheet") -> Iterator[list[str]]:
    sheet.reset_dimensions()  # type: ignore[attr-defined]  # Some programs write a wrong size.
    for row in sheet.iter_rows():
        yield ["" if cell.value is None else _shown(cell.value, cell.number_format) for cell in row]


def _shown(value: object, number_format: str) -> str:
    """Write a value with all its digits, and with the parts of its format that change what it means."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ", "seconds")
    if not isinstance(value, int | float):
        return str(getattr(value, "text", value))  # An array formula is an object.
    if "%" in _LITERAL.sub("", number_format):
        return f"{value * 100:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    if re.fullmatch("0+", number_format) and digits.isdigit():
        return digits.zfill(len(number_format))
    currency = _CURRENCY.search(number_format.replace("[$", "["))
    return f"{currency[0]}{digits}" if currency else digits


def _markdown(given: Iterable[Sequence[str]]) -> str:
    """Write rows as a table, without those that are empty. Titles above the header become paragraphs."""
    rows = [filled for row in given if (filled := {n: _cell(v) for n, v in enumerate(row) if v.strip()})]
    if not rows:
        return ""
    last_columns = Counter(max(row) for row in rows[:_SAMPLE_ROWS])
    usual = max(last_columns, key=lambda column: (last_columns[column], column))
    header = next(number for number, row in enumerate(rows) if max(row) >= usual)
    if len(rows[0]) > 2 or header == len(rows) - 1:
        header = 0  # The first row is no title. Some rows below it only have more cells.
    titles = [" ".join(row.values()) for row in rows[:header]]
    columns = sorted({column for row in rows[header:] for column in row})
    lines = [f"| {' | '.join(row.get(column, '') for column in columns)} |" for row in rows[header:]]
    lines.insert(1, "|" + " --- |" * len(columns))
    return "\n\n".join([*titles, "\n".join(lines)])


def _cell(value: str) -> str:
    """A bar is quoted and not escaped, because redaction would miss a secret that gained a backslash."""
    value = value.strip().replace("\n", " ")
    return f'"{value}"' if "|" in value else value

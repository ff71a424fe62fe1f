"""The formats that the converter reads, each named by its usual suffix."""

from pathlib import PurePosixPath

MARKDOWN = (".md", ".markdown")
HTML = (".html", ".htm")
SEPARATED = (".csv", ".tsv")
ARCHIVES = (".docx", ".xlsx", ".xlsm", ".pptx", ".epub")
PLAIN = (".txt", ".pdf")
"""Formats whose text has no headings, whatever it looks like."""
SUFFIXES = (*MARKDOWN, *PLAIN, *HTML, *SEPARATED, *ARCHIVES)
NEED_EXTRA = (".pdf", *HTML, *ARCHIVES)
"""Formats whose parsers come with hal-engine[documents]."""


class Unreadable(Exception):
    """A file cannot be read. The message gives the cause, without a path or any of the file's content."""


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()

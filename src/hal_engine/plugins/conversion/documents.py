"""Turns a document into Markdown. Each parser is imported when it is first needed."""

from io import BytesIO
from zipfile import ZipFile

from hal_engine.plugins.conversion.formats import ARCHIVES, HTML, SEPARATED, Unreadable
from hal_engine.plugins.conversion.tables import csv_as_markdown, workbook_as_markdown
from hal_engine.plugins.conversion.text import decode

MAX_UNPACKED_RATIO = 4
MAX_PDF_CHARS = 10_000_000

_TOO_MUCH = "it unpacks to too much. Split it"
_MEANS_WINDOWS_1252 = ("iso-8859-1", "latin1")  # As browsers read these labels.


def as_markdown(data: bytes, suffix: str, max_bytes: int) -> str:
    """Convert a file whose name ends in `suffix`. Raises Unreadable, or whatever its parser raises."""
    if suffix in SEPARATED:
        return csv_as_markdown(decode(data))
    if suffix in ARCHIVES:
        with ZipFile(BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_RATIO * max_bytes:
                raise Unreadable(_TOO_MUCH)
    if suffix in (".xlsx", ".xlsm"):
        return workbook_as_markdown(data)
    return _with_markitdown(data, suffix, max_bytes)


def pdf_text(data: bytes) -> str:
    """Return a PDF's text by pages. This is much quicker than `as_markdown`, but finds no tables."""
    from pypdfium2 import PdfDocument  # type: ignore[import-untyped]

    with PdfDocument(data) as pdf:
        pages = [page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in pdf]
    return "\n\n".join(f"# Page {number}\n\n{text}" for number, text in enumerate(pages, 1) if text.strip())


def _with_markitdown(data: bytes, suffix: str, max_bytes: int) -> str:
    from bs4.dammit import EncodingDetector
    from markitdown import ArchiveLimits, DocumentConverter, PdfLimits, ResourceLimitExceeded, StreamInfo
    from markitdown.converters import DocxConverter, EpubConverter, HtmlConverter, PdfConverter, PptxConverter

    options: dict[str, object] = {
        # Nothing is escaped, because redaction would miss a secret that gained a backslash.
        "escape_underscores": False,
        "escape_asterisks": False,
    }
    if suffix in HTML:
        declared = EncodingDetector.find_declared_encoding(data, is_html=True)
        html = decode(data, "cp1252" if declared in _MEANS_WINDOWS_1252 else declared)
        return HtmlConverter().convert_string(html, url=None, **options).markdown
    options |= {
        # The library counts a character again on each of its passes.
        "pdf_limits": PdfLimits(max_bytes, max_total_chars=3 * MAX_PDF_CHARS, max_output_chars=MAX_PDF_CHARS),
        "archive_limits": ArchiveLimits(
            max_member_bytes=max_bytes, max_total_bytes=MAX_UNPACKED_RATIO * max_bytes
        ),
    }
    converters: dict[str, type[DocumentConverter]] = {
        ".pdf": PdfConverter,
        ".docx": DocxConverter,
        ".epub": EpubConverter,
        ".pptx": PptxConverter,
    }
    try:
        return converters[suffix]().convert(BytesIO(data), StreamInfo(extension=suffix), **options).markdown
    except ResourceLimitExceeded:
        raise Unreadable(_TOO_MUCH) from None

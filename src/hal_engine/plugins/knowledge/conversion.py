"""Turns a document into Markdown or plain text."""

from io import BytesIO

from bs4.dammit import EncodingDetector
from markitdown import ArchiveLimits, PdfLimits, ResourceLimitExceeded, StreamInfo
from markitdown.converters import DocxConverter, EpubConverter, HtmlConverter, PdfConverter

from hal_engine.core.text import mend
from hal_engine.plugins.knowledge.files import MARKDOWN, Unreadable, decode

PLAIN = (".txt", ".pdf")
"""Formats whose text has no headings, whatever it looks like."""
SUFFIXES = (*MARKDOWN, *PLAIN, ".html", ".htm", ".docx", ".epub")
MAX_UNPACKED_RATIO = 4
MAX_PDF_CHARS = 10_000_000

_MEANS_WINDOWS_1252 = ("iso-8859-1", "latin1")  # As browsers read these labels.


def convert(data: bytes, suffix: str, max_bytes: int) -> str:
    """Raises Unreadable. An archive may unpack to `MAX_UNPACKED_RATIO` times `max_bytes`."""
    if not data or suffix in (*MARKDOWN, ".txt"):
        return decode(data)
    try:
        return mend(_convert(data, suffix, max_bytes)).replace("\0", "")
    except Unreadable:
        raise
    except ResourceLimitExceeded:
        raise Unreadable("it unpacks to too much. Split it") from None
    except Exception as error:  # The parsers raise all kinds, with text that may quote the file.
        kind = suffix[1:].upper()
        raise Unreadable(f"it is damaged, encrypted or not {kind} ({type(error).__name__})") from None


def _convert(data: bytes, suffix: str, max_bytes: int) -> str:
    stream, info = BytesIO(data), StreamInfo(extension=suffix)
    if suffix == ".pdf":
        # The library counts a character again on each of its passes.
        pdf = PdfLimits(max_bytes, max_total_chars=3 * MAX_PDF_CHARS, max_output_chars=MAX_PDF_CHARS)
        return PdfConverter().convert(stream, info, pdf_limits=pdf).markdown
    if suffix in (".docx", ".epub"):
        limits = ArchiveLimits(max_member_bytes=max_bytes, max_total_bytes=MAX_UNPACKED_RATIO * max_bytes)
        converter = DocxConverter if suffix == ".docx" else EpubConverter
        return converter().convert(stream, info, archive_limits=limits).markdown
    declared = EncodingDetector.find_declared_encoding(data, is_html=True)
    html = decode(data, None if declared in _MEANS_WINDOWS_1252 else declared)
    return HtmlConverter().convert_string(html).markdown

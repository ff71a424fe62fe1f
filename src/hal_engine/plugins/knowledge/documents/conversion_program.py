"""A program that turns documents into Markdown. It imports nothing of ours, so that it starts quickly.

Each input is a line of JSON and then the file. Each output is a line with a size, and that many bytes of
JSON: the text, or the problem.
"""

import json
import signal
import sys
from io import BytesIO

from markitdown import ArchiveLimits, PdfLimits, ResourceLimitExceeded, StreamInfo
from markitdown.converters import DocxConverter, EpubConverter, HtmlConverter, PdfConverter

MAX_UNPACKED_RATIO = 4
MAX_PDF_CHARS = 10_000_000


def _markdown(data: bytes, suffix: str, max_bytes: int) -> str:
    """Convert a file. Nothing is escaped, because redaction would miss a secret that gained a backslash."""
    stream, info = BytesIO(data), StreamInfo(extension=suffix)
    if suffix == ".pdf":
        # The library counts a character again on each of its passes.
        pdf = PdfLimits(max_bytes, max_total_chars=3 * MAX_PDF_CHARS, max_output_chars=MAX_PDF_CHARS)
        return PdfConverter().convert(stream, info, pdf_limits=pdf).markdown
    if suffix in (".docx", ".epub"):
        limits = ArchiveLimits(max_member_bytes=max_bytes, max_total_bytes=MAX_UNPACKED_RATIO * max_bytes)
        converter = DocxConverter if suffix == ".docx" else EpubConverter
        return (
            converter()
            .convert(stream, info, archive_limits=limits, escape_underscores=False, escape_asterisks=False)
            .markdown
        )
    html = data.decode()
    return HtmlConverter().convert_string(html, escape_underscores=False, escape_asterisks=False).markdown


def _answer(data: bytes, suffix: str, max_bytes: int) -> dict[str, str]:
    try:
        return {"text": _markdown(data, suffix, max_bytes)}
    except ResourceLimitExceeded:
        return {"problem": "it unpacks to too much. Split it"}
    except Exception as error:  # The parsers raise all kinds, with text that may quote the file.
        return {"problem": f"it is damaged, encrypted or not {suffix[1:].upper()} ({type(error).__name__})"}


def _main() -> None:
    output, sys.stdout = sys.stdout.buffer, sys.stderr  # A parser may print.
    for line in sys.stdin.buffer:
        job = json.loads(line)
        if sys.platform != "win32":
            signal.alarm(job["seconds"])  # This ends the process if the server has died and cannot.
        answer = json.dumps(_answer(sys.stdin.buffer.read(job["size"]), job["suffix"], job["max_bytes"]))
        if sys.platform != "win32":
            signal.alarm(0)
        output.write(f"{len(answer)}\n{answer}".encode())
        output.flush()


if __name__ == "__main__":
    _main()

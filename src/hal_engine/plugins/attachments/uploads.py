"""Checks a user's file, and makes the copy that a model reads if no vendor would take the file itself."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from hal_engine.core.attachments import PDF, copy_of, file_of, readable_type
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Attachment
from hal_engine.host import Host
from hal_engine.plugins.conversion.converter import Converter
from hal_engine.plugins.conversion.formats import ARCHIVES, SEPARATED, Unreadable, suffix_of

MAX_TEXT_BYTES = 10_000_000
MAX_IMAGE_BYTES = 3_750_000
"""In base64, this is the most that Claude accepts."""

_OFFICE = "application/vnd.openxmlformats-officedocument"
_TEXT_TYPES = {
    ".txt": "text/plain",
    ".md": "text/markdown",
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".xlsm": "application/vnd.ms-excel.sheet.macroenabled.12",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".epub": "application/epub+zip",
}
_MAIN_PARTS = {b"word/document": ".docx", b"ppt/presentation": ".pptx", b"xl/workbook": ".xlsx"}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".heic", ".heif", ".avif", ".bmp", ".tiff")
_OTHER_IMAGE = re.compile(
    rb"\0.{3}ftyp(hei[cxms]|hev[cx]|mif1|msf1|avi[fs])|BM.{4}\0{4}|II\*\0.{3}\0|MM\0\*", re.DOTALL
)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_UNKNOWN = "is not a PDF, an image, a text file, or a CSV, DOCX, XLSX, PPTX or EPUB file."


class Uploads:
    def __init__(self, host: Host, converter: Converter) -> None:
        self._converter, self._redact = converter, host.redact
        self._max_bytes = host.kernel.settings.orchestrator.max_attachment_bytes
        self._max_image_bytes = max(host.kernel.settings.attachments.max_image_bytes, self._max_bytes)

    async def prepare(self, name: str, data: bytes) -> Sequence[Attachment]:
        """Return the file to show, and then the model's copy if it needs one. Raises HalError."""
        media_type = readable_type(data)
        if media_type == PDF and suffix_of(name) in _TEXT_TYPES and not data.startswith(b"%PDF-"):
            media_type = None  # It only mentions a PDF's first line.
        is_image = media_type != PDF and bool(media_type or _OTHER_IMAGE.match(data))
        if len(data) > (limit := self._max_image_bytes if is_image else self._max_bytes):
            raise _too_large(name, data, limit)
        try:
            if is_image:
                return await self._image(name, data, media_type)
            return await (self._pdf(name, data) if media_type else self._document(name, data))
        except Unreadable as cause:
            if len(data) > self._max_bytes:
                raise _too_large(name, data, self._max_bytes, f" It was not shrunk: {cause}.") from None
            raise HalError("INVALID_MESSAGE", f"The attachment {name} cannot be read: {cause}.") from None

    async def _image(self, name: str, data: bytes, media_type: str | None) -> Sequence[Attachment]:
        limit = min(self._max_bytes, MAX_IMAGE_BYTES)
        if not media_type or len(data) > self._max_bytes:
            shrunk = await self._converter.shrink(data, limit)
            if suffix_of(name) not in (".jpg", ".jpeg", ""):
                name = str(PurePosixPath(name).with_suffix(".jpg"))
            return [await asyncio.to_thread(file_of, name, "image/jpeg", shrunk)]
        file = await asyncio.to_thread(file_of, name, media_type, data)
        if len(data) > limit or await asyncio.to_thread(_is_too_wide, data):
            with suppress(Unreadable):  # Some vendors take it as it is.
                return [file, copy_of(file, "image/jpeg", await self._converter.shrink(data, limit))]
        return [file]

    async def _pdf(self, name: str, data: bytes) -> Sequence[Attachment]:
        """A PDF's text is for a model that cannot take the PDF itself. A scan has none."""
        file = await asyncio.to_thread(file_of, name, PDF, data)
        with suppress(Unreadable):
            if b"%%EOF" in data:
                text = await self._redacted(await self._converter.pdf_text(data))
                return [file, copy_of(file, "text/markdown", text)]
        return [file]

    async def _document(self, name: str, data: bytes) -> Sequence[Attachment]:
        suffix = _format_of(name, data)
        try:
            text = await self._converter.convert(data, suffix)
        except Unreadable:
            if suffix == ".txt" and suffix_of(name) != ".txt":
                raise HalError("INVALID_MESSAGE", f"The attachment {name} {_UNKNOWN}") from None
            raise
        content = await self._redacted(text)
        if content != text.encode():  # The file itself holds a secret, so only its redacted text is kept.
            name += "" if suffix in (".txt", ".md") else ".txt"
            return [await asyncio.to_thread(file_of, name, "text/plain", content)]
        file = await asyncio.to_thread(file_of, name, _TEXT_TYPES[suffix], data)
        return [file] if content == data else [file, copy_of(file, "text/markdown", content)]

    async def _redacted(self, text: str) -> bytes:
        if not text.strip():
            raise Unreadable("it holds no text")
        if len(text.encode()) > MAX_TEXT_BYTES:
            raise Unreadable(f"it has over {MAX_TEXT_BYTES:,} bytes of text. Split it")
        try:
            return (await asyncio.to_thread(self._redact, text)).encode()
        except HalError:
            raise Unreadable("it could not be searched for secrets in time") from None


def _format_of(name: str, data: bytes) -> str:
    """The content decides, since some clients send no name. Source code, JSON and HTML count as text."""
    suffix = suffix_of(name)
    if data.startswith(_OLD_OFFICE):
        raise Unreadable("it has a password or an old Office format. Save it as plain DOCX, XLSX or PPTX")
    if data.startswith(b"PK\x03\x04"):
        by_content = (known for part, known in _MAIN_PARTS.items() if part in data)
        return suffix if suffix in ARCHIVES else next(by_content, ".txt")
    if suffix in (".pdf", *_IMAGE_SUFFIXES) or name == "image":  # Other protocols' images have that name.
        raise HalError(
            "INVALID_MESSAGE", f"The attachment {name} is not a PDF or an image, despite its name."
        )
    return suffix if suffix in (*ARCHIVES, *SEPARATED, ".md") else ".txt"


def _is_too_wide(image: bytes) -> bool:
    try:
        from hal_engine.plugins.conversion.images import is_too_wide
    except ImportError:
        return False
    return is_too_wide(image)


def _too_large(name: str, data: bytes, limit: int, more: str = "") -> HalError:
    return HalError(
        "TOO_LARGE", f"The attachment {name} has {len(data)} bytes, and the limit is {limit}.{more}"
    )

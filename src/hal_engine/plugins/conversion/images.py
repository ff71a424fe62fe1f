"""Turns an image into one that every vendor accepts."""

from io import BytesIO

from PIL import Image, ImageOps

from hal_engine.plugins.conversion.formats import Unreadable

MAX_PIXELS = 110_000_000
_SHRUNK_PIXELS = 4_000_000
"""Vendors scale a larger image down themselves. The limit is an area, so a long screenshot stays legible."""
_LONGEST_SIDE = 8_000
_SHORTEST_SIDE = 64
_USUAL = ("JPEG", "PNG", "GIF", "WEBP")


def is_too_wide(data: bytes) -> bool:
    """Whether a side of an image is longer than Claude accepts. This reads only the header."""
    try:
        return max(Image.open(BytesIO(data), formats=_USUAL).size) > _LONGEST_SIDE
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow raises all kinds. The vendor judges a damaged image.
        return False


def shrink(data: bytes, max_bytes: int) -> bytes:
    """Return an upright JPEG of at most `max_bytes`, without the original's location or other metadata."""
    from pi_heif import register_heif_opener  # type: ignore[import-untyped]

    register_heif_opener()
    Image.MAX_IMAGE_PIXELS = None
    image: Image.Image = Image.open(BytesIO(data), formats=(*_USUAL, "AVIF", "HEIF", "BMP", "TIFF"))
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        raise Unreadable("it has several pages. Save it as a PDF")
    scale = min(1, (_SHRUNK_PIXELS / (image.width * image.height)) ** 0.5, _LONGEST_SIDE / max(image.size))
    longest = round(max(image.size) * scale)
    image.draft(None, (max(int(image.width * scale), 1), max(int(image.height * scale), 1)))
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable(f"it has over {MAX_PIXELS:,} pixels. Make it smaller")
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda level: level / 256)
    if image.mode not in ("RGB", "RGBA") or "transparency" in image.info:
        image = image.convert("RGBA")
    while True:
        image.thumbnail((longest, longest))
        upright = ImageOps.exif_transpose(image)
        page = Image.new("RGB", upright.size, "white")
        page.paste(upright, mask=upright if upright.mode == "RGBA" else None)
        page.save(output := BytesIO(), "JPEG", quality=85)
        if output.tell() <= max_bytes:
            return output.getvalue()
        if (longest := longest * 3 // 4) < _SHORTEST_SIDE:
            raise Unreadable(f"it cannot be shrunk to {max_bytes:,} bytes")

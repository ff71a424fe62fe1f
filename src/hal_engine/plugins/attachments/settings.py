"""The setting `attachments`."""

from pydantic import Field, PositiveInt

from hal_engine.config.section import Section


class AttachmentSettings(Section):
    max_text_tokens: int = Field(default=100_000, ge=500)
    max_image_bytes: PositiveInt = 50_000_000
    timeout_seconds: float = Field(default=30, gt=0, le=3_600)
    processes: int = Field(default=4, ge=1, le=64)
    max_memory_bytes: int = Field(default=1_500_000_000, ge=500_000_000)
    fetch_links: bool = False

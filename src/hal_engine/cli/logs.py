"""Sets up logging for a command. The library itself never configures logging."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from hal_engine.core.errors import ConfigError

_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime", "color_message"}


class JsonLines(logging.Formatter):
    """Formats each log record as one line of JSON, with its `extra` fields."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        extra = {
            name: value
            for name, value in vars(record).items()
            if name not in _STANDARD_FIELDS and name not in line
        }
        return json.dumps(line | extra, default=str)


def set_up_logging() -> None:
    name = os.environ.get("LOG_LEVEL", "").strip().upper() or "INFO"
    level = logging.getLevelNamesMapping().get(name)
    if level is None:
        raise ConfigError("LOG_LEVEL must be debug, info, warning, error or critical.")
    handler = logging.StreamHandler()
    readable = logging.Formatter("%(asctime)s %(levelname)-7s %(name)s: %(message)s", "%H:%M:%S")
    handler.setFormatter(readable if sys.stderr.isatty() else JsonLines())
    # At debug level, libraries log frames, headers and request bodies; httpx logs whole URLs at info.
    logging.basicConfig(level=max(level, logging.INFO), handlers=[handler], force=True)
    logging.getLogger("httpx").setLevel(max(level, logging.WARNING))
    logging.getLogger("hal_engine").setLevel(level or logging.DEBUG)
    logging.captureWarnings(True)

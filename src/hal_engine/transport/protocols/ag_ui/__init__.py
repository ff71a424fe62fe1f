"""The AG-UI protocol."""

from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject

PROTOCOL = "ag-ui"


def run_error(error: HalError) -> JsonObject:
    """Return the AG-UI event for an error. It is a plain dict, so it needs no ag-ui-protocol package."""
    return {"type": "RUN_ERROR", "message": error.message, "code": error.code}

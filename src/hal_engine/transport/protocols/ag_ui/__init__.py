"""The AG-UI protocol."""

from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject

PROTOCOL = "ag-ui"


def run_error(error: HalError) -> JsonObject:
    return {"type": "RUN_ERROR", "message": error.message, "code": error.code}

"""Turns the errors that a user can fix into a one-line message and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hal_engine.core.errors import ConfigError, HalError


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the process with status 1 on a failure that the user can fix. A bug keeps its traceback."""
    try:
        yield
    except (ConfigError, HalError) as error:
        sys.exit(" ".join(str(error).splitlines()))

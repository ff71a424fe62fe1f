import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.warm_python import warm_python


@pytest.fixture
def hal(tmp_path):
    """Starts the real command in an empty directory, and ends it with the test."""
    with ExitStack() as stack:

        def start(*arguments, python=None, **variables):
            inherited = {k: v for k, v in os.environ.items() if k not in ("HAL_TOKEN", "LOG_LEVEL", "PORT")}
            process = subprocess.Popen(
                [python or warm_python(), "-m", "hal_engine", *arguments],
                cwd=tmp_path,
                env=inherited | {"COLUMNS": "30"} | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        yield start

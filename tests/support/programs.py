"""Programs that some tests need."""

import os
import shutil

import pytest


def need(program, *also_in):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    path = shutil.which(program, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, also_in)]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path

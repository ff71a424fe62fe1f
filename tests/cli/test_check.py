import subprocess
import sys
from importlib.metadata import version

import pytest


def test_a_good_config_passes_and_leaves_no_file(hal, tmp_path):
    (tmp_path / "shop.py").write_text("from hal_engine import ToolRegistry\ntools = ToolRegistry()")
    (tmp_path / "hal.yaml").write_text("tools: shop:tools\nsession_store: sqlite:///data/hal.db")
    process = hal("check", "hal.yaml")
    assert (process.communicate(), process.returncode) == (("hal.yaml: OK\n", ""), 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hal.yaml", "shop.py"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("typo.yaml", "orchestrator.max_tool_round is not a setting. Did you mean max_tool_rounds?"),
        ("store.yaml", "session_store"),
        ("missing.yaml", "No such file"),
        ("server.py", "server.py:engine"),
        ("os:sep", "not the result of create_hal_engine()"),
    ],
)
def test_a_bad_target_fails_with_one_line(hal, tmp_path, target, cause):
    (tmp_path / "typo.yaml").write_text("orchestrator: {max_tool_round: 1}")
    (tmp_path / "store.yaml").write_text("session_store: floppy://a")
    process = hal("check", target)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert line.startswith(f"{target}: ")
    assert cause in line


def test_a_letter_that_the_outputs_encoding_lacks_is_escaped(hal, tmp_path):
    (tmp_path / "blå.yaml").write_text("provider: mock")
    assert hal("check", "blå.yaml", PYTHONIOENCODING="ascii").communicate() == ("bl\\xe5.yaml: OK\n", "")


def test_the_version_is_the_packages(hal):
    assert hal("--version").communicate()[0] == f"hal {version('hal-engine')}\n"


def test_the_command_starts_without_importing_the_server():
    code = "import sys, hal_engine.cli; print({'fastapi', 'openai', 'uvicorn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

"""The servers that can be measured, and how each is installed."""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.process import Failure, find_program

_SERVERS = Path(__file__).parent / "servers"
_ENVIRONMENTS = Path(__file__).parent / ".envs"


@dataclass(frozen=True)
class Server:
    name: str
    program: str = "hal.py"
    pins: str = ""
    """A peer's list of packages, in servers/pins."""
    store: str = "sqlite"
    provider: Mapping[str, object] = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)
    """HAL Engine's other settings."""
    has_tool: bool = False
    workers: int = 1

    @property
    def is_ours(self) -> bool:
        return self.program == "hal.py"

    def install(self) -> list[str]:
        """The command that starts it. A peer is installed first, unless that was done with these pins."""
        module = ["-m", f"benchmarks.servers.{Path(self.program).stem}"]
        if self.workers > 1:
            serve = "serve", "benchmarks.servers.hal:engine", f"--workers={self.workers}"
            return [sys.executable, "-m", "hal_engine", *serve]
        if not self.pins:
            return [sys.executable, *module]
        home, pins = _ENVIRONMENTS / self.name, _SERVERS / "pins" / self.pins
        is_node, stamp = pins.suffix == ".json", home / "installed"
        if not stamp.exists() or stamp.read_bytes() != pins.read_bytes():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(parents=True)
            (_install_node if is_node else _install_python)(home, pins)
            shutil.copy(pins, stamp)
        if is_node:  # Node looks for packages beside the program.
            return ["node", str(shutil.copy(_SERVERS / self.program, home))]
        return [str(home / "bin/python"), *module]


def _install_python(home: Path, pins: Path) -> None:
    if uv := find_program("uv"):
        _run(uv, "venv", "--python", sys.executable, home)
        _run(uv, "pip", "install", "--compile-bytecode", "--python", home / "bin/python", "-r", pins)
    else:
        _run(sys.executable, "-m", "venv", home)
        _run(home / "bin/python", "-m", "pip", "install", "-r", pins)


def _install_node(home: Path, pins: Path) -> None:
    shutil.copy(pins, home / "package.json")
    _run("npm", "install", "--prefix", home, "--ignore-scripts", "--no-audit", "--no-fund")


def _run(*command: str | Path) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise Failure(f"could not be installed: {command[0]} is missing") from None
    except subprocess.CalledProcessError as error:
        raise Failure(f"could not be installed: {error.stderr[-500:]}") from None


HAL = Server("hal")
NO_WINDOW = Server("hal-no-window", settings={"orchestrator": {"delta_window_seconds": 0}})
TWO_WORKERS = Server("hal-2-workers", workers=2)
RELAY = Server("relay", "relay.py")
NODE = Server("node", "node.mjs", "node.json")
PYTHON_PEERS = (
    Server("agno", "agno.py", "agno.txt"),
    Server("openai-agents", "openai_agents.py", "openai-agents.txt"),
    Server("langgraph", "langgraph.py", "langgraph.txt"),
    Server("pydantic-ai", "pydantic_ai.py", "pydantic-ai.txt"),
)
PEERS = (RELAY, NODE, *PYTHON_PEERS)
COMPARED = (HAL, NO_WINDOW, *PEERS)
BILLED = (HAL, *(peer for peer in PYTHON_PEERS if peer.name in ("langgraph", "pydantic-ai")))
VENDORS = (
    Server("hal-responses", provider={"api": "responses"}),
    Server("hal-anthropic", provider={"type": "anthropic", "model": "claude-sonnet-5-5"}),
    Server(
        "hal-bedrock", provider={"type": "bedrock", "model": "amazon.nova-pro-v1:0", "region": "eu-west-1"}
    ),
    Server(
        "hal-vertex",
        provider={"type": "vertex", "model": "gemini-3.8-flash", "project": "demo", "access_token": "dummy"},
    ),
)
STORES = tuple(Server(f"hal-{store}", store=store) for store in ("memory", "redis", "postgres"))
ONE_PROCESS = (*COMPARED, *VENDORS, *STORES)
SERVERS = (*ONE_PROCESS, TWO_WORKERS)

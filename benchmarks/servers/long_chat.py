"""What a peer needs for the `bill` workload: its model, its room for a request, and a question's passages."""

import json
import os
from pathlib import Path

from benchmarks.servers.serving import INSTRUCTIONS

_SETTINGS = json.loads(os.environ["SETTINGS"])
_PASSAGES = json.loads(Path(_SETTINGS["documents"]).read_text()) if _SETTINGS["documents"] else {}

MODEL = _SETTINGS["provider"]["model"]
IS_CLAUDE = _SETTINGS["provider"]["type"] == "anthropic"
# As in HAL Engine, a quarter of the window is kept for the reply, and a token is estimated on the high side.
ROOM_TOKENS = _SETTINGS["provider"]["context_window"] * 3 // 4
CHARS_PER_TOKEN = 3


def instructions_for(prompt: str) -> str:
    return f"{INSTRUCTIONS}\n\n{_PASSAGES[prompt]}" if _PASSAGES else INSTRUCTIONS

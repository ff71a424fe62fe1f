"""The converter's process, in which every parser runs.

Each input is a line of JSON and then a file. Each output is a line with "done" or "problem" and a size,
and then that many bytes: the result, or the cause.
"""

import json
import os
import signal
import sys
from dataclasses import astuple
from typing import Any

from hal_engine.core.text import fix_surrogates
from hal_engine.plugins.conversion.documents import as_markdown, pdf_text
from hal_engine.plugins.conversion.formats import Unreadable


def _do(job: dict[str, Any], data: bytes) -> bytes:
    match job["task"]:
        case "shrink":
            from hal_engine.plugins.conversion.images import shrink

            return shrink(data, job["max_bytes"])
        case "search":
            from hal_engine.plugins.conversion.excerpts import excerpts

            found = excerpts(job["name"], data.decode(), job["messages"], job["max_tokens"])
            text = json.dumps([astuple(passage) for passage in found])
        case "pdf_text":
            text = pdf_text(data)
        case _:
            text = as_markdown(data, job["suffix"], job["max_bytes"])
    return fix_surrogates(text).replace("\0", "").encode()


def _answer(job: dict[str, Any], data: bytes) -> tuple[str, bytes]:
    try:
        return "done", _do(job, data)
    except Unreadable as error:
        cause = str(error)
    except MemoryError:
        cause = "it needs too much memory. Split it"
    except ImportError as error:
        cause = f"the server lacks the package {error.name}, which comes with hal-engine[documents]"
    except Exception as error:  # The parsers raise all kinds, with text that may quote the file.
        expected = job.get("suffix", "")[1:].upper() or "what its name says"
        cause = f"it is damaged, encrypted or not {expected} ({type(error).__name__})"
    return "problem", cause.encode()


def _limit(seconds: int, memory_bytes: int | None) -> None:
    if sys.platform != "win32":
        signal.alarm(seconds)  # This ends the process if the server has died and cannot.
    if sys.platform == "linux" and memory_bytes:
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        if most == resource.RLIM_INFINITY or memory_bytes < most:
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, most))


def _main() -> None:
    output, sys.stdout = sys.stdout.buffer, sys.stderr  # A parser may print.
    for line in sys.stdin.buffer:
        job = json.loads(line)
        _limit(job["seconds"], job["memory_bytes"])
        status, answer = _answer(job, sys.stdin.buffer.read(job["size"]))
        _limit(0, None)
        output.write(f"{status} {len(answer)}\n".encode() + answer)
        output.flush()


if __name__ == "__main__":
    # Numerical libraries reserve memory for a thread on every core, which would count against the limit.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    _main()

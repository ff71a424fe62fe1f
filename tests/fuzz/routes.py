"""Fuzzes the HTTP routes of a server that it starts on loopback. It needs the `schemathesis` command.

    python -m tests.fuzz.routes [SECONDS]

Schemathesis takes the routes of the OpenAPI document. Meanwhile, those of the other protocols and of the chat
page get spoiled bodies, and must answer each in their own shape, and never with a server error.
"""

import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from tests.fuzz.stage import PNG, TOKEN, new_engine, spoiled

URL = f"data:image/png;base64,{PNG}"
SCHEDULE = {"name": "News", "message": "Hi", "cron": "0 7 * * *", "timezone": "Asia/Tokyo", "agent": "helper"}
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,"
    "response_headers_conformance,negative_data_rejection,ignored_auth,use_after_free"
)
SHAPES = {
    "/v1/chat/completions": (r'(?s)(\{"id":"chatcmpl-.*|.*data: \[DONE\]\n\n)', r'\{"error":\{"message":.*'),
    "/ai-sdk": (r"(?s).*data: \[DONE\]\n\n", r"(?s)[^{].*"),
    "/ag-ui": (r'(?s).*"type":"RUN_(FINISHED|ERROR)".*', r'\{"type":"RUN_ERROR","message":.*'),
    "/ui/api/markdown": (r'\[(\{"finished":.*)?\]', r'\{"error":".*","code":"\w+"\}'),
    "/schedules": (r'\{"name":.*', r'\{"error":".*","code":"\w+"\}'),
}
"""For each route, the body of a success and that of a refusal."""


def well_formed(chat, id, text, ticket):
    said = {"type": "text", "text": text}
    files = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "file", "file": {"file_data": URL}}]
    history = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant")]
    completion = {"model": "default", "messages": [*history, {"role": "user", "content": [said, *files]}]}
    yield "/v1/chat/completions", completion | {"n": 1, "response_format": {"type": "text"}}
    yield "/v1/chat/completions", completion | {"stream": True, "stream_options": {"include_usage": True}}

    asks = {"id": id, "role": "user", "parts": [said, {"type": "file", "url": URL, "filename": "a.png"}]}
    approval = {"id": ticket, "approved": True, "reason": "a"}
    part = {"type": "tool-refund", "state": "approval-responded", "toolCallId": "c", "approval": approval}
    for trigger in "submit-message", "regenerate-message":
        yield "/ai-sdk", {"id": chat, "messages": [asks], "trigger": trigger, "agent": "default"}
    yield "/ai-sdk", {"id": chat, "messages": [{"id": "a", "role": "assistant", "parts": [part]}]}

    image = {"type": "image", "source": {"type": "data", "value": PNG, "mimeType": "image/png"}}
    run = {"threadId": chat, "runId": "r", "messages": [{"id": id, "role": "user", "content": [said, image]}]}
    yield "/ag-ui", run | {"forwardedProps": {"agent": "default"}}
    resume = {"interruptId": ticket, "status": "resolved", "payload": {"approved": True, "answer": ["a"]}}
    answer = {"id": "a", "role": "assistant", "content": "Hello"}
    yield "/ag-ui", run | {"messages": [*run["messages"], answer], "resume": [resume]}

    markdown = "# A\n\n|a|b|\n|-|:-|\n|[c](https://example.com)|![d](e)|\n\n> - f\n\n```py\nx = 1\n"
    yield "/ui/api/markdown", {"sources": [{"text": markdown, "streaming": True}]}
    yield "/schedules", SCHEDULE  # Schemathesis seldom hits on a valid one.
    yield "/schedules", {"name": "Often", "message": "Hi", "everySeconds": 3600}


async def send_spoiled_bodies(http, seconds):
    """Returns the number of wrong answers."""
    pick, end, statuses, wrong = random.Random(0).choice, time.monotonic() + seconds, Counter(), 0
    ticket = "t-1:awaiting_approval:1"
    while time.monotonic() < end:
        chat, id = f"c{statuses.total() // 40}", f"m{pick(range(20))}"
        path, body = pick([*well_formed(chat, id, pick(["Hi", "refund", "ask"]), ticket)])
        for _ in range(pick([0, 1, 1, 1, 2])):
            body = spoiled(body, pick)
        response = await http.post(path, content=json.dumps(body))
        statuses[path, response.status_code] += 1
        ticket = next(iter(re.findall(r'"([\w-]+:awaiting_\w+:\d+)"', response.text)), ticket)
        if response.is_server_error or not re.fullmatch(SHAPES[path][response.is_error], response.text):
            wrong += 1
            print(f"WRONG: {path} {json.dumps(body)[:600]} -> {response.status_code} {response.text[:300]}")
        if path == "/schedules" and response.is_success:
            await http.delete(f"/schedules/{response.json()['id']}")
    print(f"{statuses.total()} bodies, {wrong} wrong answers: {sorted(statuses.items())}")
    return wrong


async def run_schemathesis(http, seconds, folder):
    """Returns its exit status. Deletions get ids of their own making, so that the real ones last."""
    config = ""
    for name, body in ("chats", None), ("schedules", SCHEDULE):
        id = (await http.post(f"/{name}", json=body)).json()["id"]
        config += f'[[operations]]\ninclude-path-regex = "/{name}/"\nexclude-method = "DELETE"\n'
        config += f'parameters = {{ id = "{id}" }}\n'
    (folder / "schemathesis.toml").write_text(config)
    process = await asyncio.create_subprocess_exec(
        *("schemathesis", "run", f"{http.base_url}openapi.json", "-H", f"Authorization: Bearer {TOKEN}"),
        *("--checks", CHECKS, "--max-time", str(seconds), "--seed", "0", "--continue-on-failure"),
        *("--exclude-path-regex", "/events$"),  # That stream never ends.
        cwd=folder,
    )
    return await process.wait()


async def main(seconds, folder):
    engine = new_engine(
        session_store=f"sqlite:///{folder}/hal.db",
        memory=True,
        index=folder / "index.db",
        scheduling={"users_may_add": True},
    )
    async with engine:
        await engine.start(0, host="127.0.0.1")
        headers = {"Authorization": f"Bearer {TOKEN}"}
        async with httpx.AsyncClient(
            base_url=engine.url, headers=headers, trust_env=False, timeout=20
        ) as http:
            runs = run_schemathesis(http, seconds, folder), send_spoiled_bodies(http, seconds)
            return any(await asyncio.gather(*runs))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 60, Path(folder))))

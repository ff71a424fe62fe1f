"""What every fake vendor does, whatever its format. A subclass gives the format and the vendor's rules.

A script has one reply for each request, or is a function of the request's body. A reply is a string, a
`Play`, an aiohttp response, or a list of steps: a dict is one event, bytes are written as they are, an
asyncio.Event pauses until it is set, and DROP cuts the connection.
"""

import asyncio
import json
import os
import re
import ssl
import subprocess
from pathlib import Path

import pytest
from aiohttp import web

from hal_engine import Text
from hal_engine.testing import VENDOR_TEXT, Play

DROP = object()


def pieces(text):
    return re.findall(r"\s*\S+|\s+", text)


def recordings(vendor):
    """The folder of a vendor's real streams, which are not ours to distribute. Skips the test without it."""
    if not (root := os.environ.get("HAL_TEST_RECORDINGS")):
        pytest.skip("HAL_TEST_RECORDINGS names no folder of recorded streams")
    return Path(root, vendor)


def self_signed(path):
    """A server's TLS context. Its certificate, for the loopback address, is written to `path`."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    key = path.with_suffix(".key")
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(path, key)
    return context


class Loopback:
    route = "/"
    content_type = "text/event-stream"
    tls = None

    def settings(self, **more):
        """The provider settings that reach this server, with retries off."""
        raise NotImplementedError

    def objection(self, body, request):
        """Why the vendor would answer this request with 400, if it would."""
        raise NotImplementedError

    def is_authorised(self, request):
        return request.headers.get("Authorization") == f"Bearer {self.api_key}"

    def refusal(self, status, message, headers=None):
        return web.json_response({"error": {"message": message}}, status=status, headers=headers)

    def render(self, play, body):
        """The steps that carry a play's parts, and then those that end its stream."""
        raise NotImplementedError

    def overloaded(self, message):
        """The step with which the vendor fails in mid-stream."""
        raise NotImplementedError

    def encode(self, event):
        return f"data: {json.dumps(event)}\n\n".encode()

    def __init__(self, script=(), *, api_key=None):
        self.script = script if callable(script) else list(script)
        self.api_key = api_key
        self.bodies, self.requests, self.headers, self.objections = [], [], [], []
        self.paths, self.connections = [], set()
        self.abandoned = asyncio.Event()

    def play(self, *plays):
        self.script += plays

    async def __aenter__(self):
        app = web.Application(client_max_size=64 * 1024 * 1024)
        app.router.add_post(self.route, self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024, ssl_context=self.tls).start()
        self.origin = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _answer(self, request):
        self.bodies.append(await request.text())
        self.requests.append(body := json.loads(await request.text()))
        self.headers.append(request.headers)
        self.paths.append(request.path_qs)
        self.connections.add(request.transport.get_extra_info("peername"))
        if self.api_key and not self.is_authorised(request):
            return self.refusal(401, f"Incorrect API key provided: {dict(request.headers)}")
        if problem := self.objection(body, request) or (not self.script and "the script has run out"):
            self.objections.append(problem)
            return self.refusal(400, problem)
        reply = self.script(body) if callable(self.script) else self.script.pop(0)
        reply = Play([Text(reply)]) if isinstance(reply, str) else reply
        reply = self._perform(reply, body) if isinstance(reply, Play) else reply
        if isinstance(reply, web.Response):
            return reply
        try:
            return await self._stream(request, reply)
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned.set()
            raise

    def _perform(self, play, body):
        if play.status != 200:
            wait = {"Retry-After": str(play.retry_after)} if play.retry_after is not None else None
            return self.refusal(play.status, VENDOR_TEXT, wait)
        steps, complete = self.render(play, body)
        endings = {"early": [], "dropped": [DROP], "silent": [asyncio.Event()], "complete": complete}
        return [*steps, *endings.get(play.ending, [self.overloaded(VENDOR_TEXT)])]

    async def _stream(self, request, steps):
        response = web.StreamResponse(headers={"Content-Type": self.content_type})
        if steps[:1] != [DROP]:
            await response.prepare(request)
        for step in steps:
            if step is DROP:
                await asyncio.sleep(0.05)  # Or some clients discard what they have not read yet.
                request.transport.close()
                break
            if isinstance(step, asyncio.Event):
                await step.wait()
            else:
                await response.write(step if isinstance(step, bytes) else self.encode(step))
        return response

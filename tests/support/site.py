"""A web site that embeds the widget. A test module imports the fixture `site`."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.process import ROOT

HOST_STYLES = """
    html { font-size: 10px; --text: red; }
    body { letter-spacing: 5px; text-transform: uppercase; }
    div, p, textarea { color: rgb(0, 0, 128) !important; }
    .order-card { border: 3px solid; }
"""


class Site:
    """A web site of static pages. Its host is `localhost`, and the engine's is 127.0.0.1."""

    def __init__(self, folder, port):
        self._folder, self.origin = folder, f"http://localhost:{port}"

    def publish(self, body, head=f"<style>{HOST_STYLES}</style>", language="en"):
        head += '<meta charset="utf-8"><title>Shop</title><link rel="icon" href="data:,">'
        (self._folder / "shop.html").write_text(f'<!doctype html><html lang="{language}">{head}<body>{body}')
        return f"{self.origin}/shop.html"


@pytest.fixture
def site(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, args=[0.01]).start()
        yield Site(tmp_path, files.server_port)
        files.shutdown()


def documented_page(server):
    """The example of docs/clients/widget.md, with this server's address."""
    text = (ROOT / "docs/clients/widget.md").read_text(encoding="utf-8")
    example = re.search(r'title="shop.html"\n(.*?)```', text, re.DOTALL)[1]
    return '<main id="cart" class="tool"></main>' + example.replace(
        "https://chat.example.com/hal", server.url
    )

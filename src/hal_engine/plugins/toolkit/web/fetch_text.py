"""A program that turns a download into text. It imports nothing of ours, so that it starts quickly.

It is a process because a thread cannot be stopped, and a stranger's page can make a parser hang, fill the
memory or crash. Its input is a line of JSON and then the body. Its output is a part of the text, and the
length of the whole.
"""

import json
import sys

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from w3lib.encoding import html_to_unicode

_MEMORY_BYTES = 1024**3
_MAX_DEPTH = 512


def _markdown(html: str, url: str) -> str:
    options = ConversionOptions(
        base_url=url,
        compact_tables=True,
        exclude_selectors=["svg", 'img[src^="data:"]'],
        max_depth=_MAX_DEPTH,
        # Some sites put the whole page inside one form.
        preprocessing=PreprocessingOptions(remove_forms=False),
    )
    return convert(html, options).content or ""


def _main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        # This limit ends the process even if the server has died.
        resource.setrlimit(resource.RLIMIT_CPU, (job["seconds"], job["seconds"]))
    _, text = html_to_unicode(job["content_type"], sys.stdin.buffer.read())
    if job["is_html"]:
        text = _markdown(text, job["url"])
    json.dump([text[job["start"] : job["end"]], len(text)], sys.stdout)


if __name__ == "__main__":
    _main()

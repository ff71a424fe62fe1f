"""Downloads an attachment that is given by its address, under the same checks as `web_fetch`."""

import asyncio

from hal_engine.core.errors import HalError
from hal_engine.settings import Settings


async def fetch(name: str, url: str, settings: Settings) -> bytes:
    """Raises HalError."""
    from hal_engine.plugins.toolkit.web.fetch import download
    from hal_engine.plugins.toolkit.web.http import WebError

    web = settings.toolkit.web
    try:
        async with asyncio.timeout(web.timeout_seconds):
            found = await download(url, web, any_type=True)
    except TimeoutError:
        cause = f"It took over {web.timeout_seconds:g} seconds."
    except WebError as error:
        cause = str(error)
    else:
        if found.is_cut:
            raise HalError("TOO_LARGE", f"The attachment {name} has over {web.max_download_bytes} bytes.")
        if not found.is_html:
            return found.body
        cause = "The address leads to a web page. Give that of the file itself."
    raise HalError("INVALID_MESSAGE", f"The attachment {name} could not be fetched. {cause}")

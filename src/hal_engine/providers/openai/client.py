"""The connection to an OpenAI-compatible server."""

import os
from functools import partial

import openai

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.providers.sdk import KEY_PER_REQUEST, SdkClient, vendor_error

__all__ = ["Client", "vendor_error"]


class Client(SdkClient):
    def __init__(self, settings: ProviderSettings) -> None:
        base_url = settings.base_url or os.environ.get("OPENAI_BASE_URL") or None
        key = settings.api_key or os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key or base_url):
            raise ConfigError(
                "provider.api_key is missing. Set it or OPENAI_API_KEY, "
                "or set provider.base_url for a server that needs no key."
            )
        create = partial(openai.AsyncOpenAI, api_key=KEY_PER_REQUEST, base_url=base_url)
        super().__init__(openai, create, key, settings.headers)

"""Asks Google's SDK for a call's URL and authorisation headers.

The SDK streams only typed chunks, which cost many times what the rest of a token does. So it gets an HTTP
client that intercepts its request, and we send that request with our own body.
"""

import asyncio
import os
import re

import httpx2
from google import genai
from google.auth.exceptions import GoogleAuthError, TransportError
from google.genai import types
from google.oauth2.credentials import Credentials

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.user import User
from hal_engine.providers.wire.keys import KEY_PER_REQUEST, key_for

_NAME = re.compile(r"[\w@:-]+([./][\w@:-]+)*", re.ASCII)
_SET_BY_SENDER = ("host", "content-length", "accept-encoding", "connection")


class _Intercepted(Exception):
    def __init__(self, request: httpx2.Request) -> None:
        self.request = request


class _InterceptingTransport(httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        raise _Intercepted(request)


class Address:
    """Finds where calls go. It looks up credentials at the first call, off the event loop."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._project, self._location = _project_and_location(settings)
        self._sdk: genai.Client | None = None
        self._opening = asyncio.Lock()

    async def for_call(self, user: User | None) -> tuple[str, dict[str, str]]:
        """Return the URL and the headers for one call."""
        settings = self._settings
        ours = {}
        if settings.api_key:
            ours["x-goog-api-key"] = await key_for(settings.api_key, user)
        elif settings.access_token:
            ours["authorization"] = f"Bearer {await key_for(settings.access_token, user)}"
        try:
            request = await self._prepare()
        except (GoogleAuthError, ValueError) as error:
            raise _no_credentials(error) from None
        headers = {name: value for name, value in request.headers.items() if name not in _SET_BY_SENDER}
        return str(request.url), headers | ours | {n.lower(): v for n, v in settings.headers.items()}

    def close(self) -> None:
        self._sdk, self._opening = None, asyncio.Lock()

    async def _prepare(self) -> httpx2.Request:
        async with self._opening:
            sdk = self._sdk = self._sdk or await asyncio.to_thread(self._open)
        config = types.GenerateContentConfig(
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True)
        )
        try:
            await anext(
                await sdk.aio.models.generate_content_stream(
                    model=self._settings.model, contents="-", config=config
                )
            )
        except _Intercepted as intercepted:
            return intercepted.request
        raise RuntimeError("google-genai did not use the HTTP client that it was given.")

    def _open(self) -> genai.Client:
        settings = self._settings
        return genai.Client(
            vertexai=True,
            project=self._project,
            location=self._location,
            api_key=KEY_PER_REQUEST if settings.api_key else None,
            credentials=Credentials(KEY_PER_REQUEST) if settings.access_token else None,  # type: ignore[no-untyped-call]
            http_options=types.HttpOptions(
                base_url=settings.base_url,
                httpx_async_client=httpx2.AsyncClient(transport=_InterceptingTransport(), trust_env=False),
            ),
        )


def _project_and_location(settings: ProviderSettings) -> tuple[str | None, str | None]:
    """The project and the location. Raises ConfigError if the settings cannot make an address."""
    project = settings.project or os.environ.get("GOOGLE_CLOUD_PROJECT") or None
    location = settings.location or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
    for key, value in ("model", settings.model), ("project", project), ("location", location):
        if value and not _NAME.fullmatch(value):
            raise ConfigError(f"provider.{key} must be an id as Google's URLs have it, not {value!r}.")
    if settings.api_key:
        settings.refuse("access_token", because="provider.api_key is set too")
        if not (settings.project or settings.location):
            return None, None
    if not project and (settings.api_key or settings.access_token or settings.base_url):
        raise ConfigError("provider.project is missing. Set it or GOOGLE_CLOUD_PROJECT.")
    return project, location


def _no_credentials(error: Exception) -> ProviderError:
    detail = type(error).__name__
    if isinstance(error, TransportError) or getattr(error, "retryable", False):
        message = "Google's token service could not be reached. Try again shortly."
        return ProviderError("SERVICE_UNAVAILABLE", message, retryable=True, detail=detail)
    message = (
        "There are no usable Google credentials and project. Check GOOGLE_APPLICATION_CREDENTIALS "
        "and provider.project, or set provider.access_token or provider.api_key."
    )
    return ProviderError("UPSTREAM_ERROR", message, detail=detail)

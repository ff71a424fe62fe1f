"""Keeps a Google access token fresh, with the user's own credentials or the machine's default ones."""

import asyncio
from weakref import WeakKeyDictionary

import google.auth
from google.auth.credentials import Credentials, TokenState, with_scopes_if_required
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request

from hal_engine.core.errors import ConfigError, ProviderError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class Identity:
    """Default credentials are looked up at the first call. All that can block runs off the event loop."""

    def __init__(self, given: object) -> None:
        if not (given is None or isinstance(given, Credentials)):
            raise ConfigError(
                f"provider.credentials must be google.auth credentials, not a {type(given).__name__}."
            )
        self._credentials: Credentials | None = given and with_scopes_if_required(given, _SCOPES)  # type: ignore[no-untyped-call]
        self._project: str | None = getattr(given, "project_id", None)
        # An engine that is started again may run on another loop.
        self._locks = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()

    async def headers(self) -> dict[str, str]:
        """The headers that authorise a call. Raises ProviderError."""
        async with self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            credentials = self._credentials
            if credentials is None or credentials.token_state != TokenState.FRESH:
                credentials = await asyncio.to_thread(self._refresh)
        headers: dict[str, str] = {}
        credentials.apply(headers)  # type: ignore[no-untyped-call]
        return headers

    def project(self) -> str:
        """The project that the credentials belong to. Call `headers` first. Raises ProviderError."""
        if not self._project:
            message = "The Google credentials name no project. Set provider.project or GOOGLE_CLOUD_PROJECT."
            raise ProviderError("UPSTREAM_ERROR", message)
        return self._project

    def _refresh(self) -> Credentials:
        try:
            if self._credentials is None:
                self._credentials, self._project = google.auth.default(scopes=_SCOPES)
            self._credentials.refresh(Request())  # type: ignore[no-untyped-call]
        except (GoogleAuthError, ValueError) as error:
            raise _no_credentials(error) from None
        return self._credentials


def _no_credentials(error: Exception) -> ProviderError:
    detail, text = type(error).__name__, str(error)
    if isinstance(error, TransportError) or getattr(error, "retryable", False):
        message = "Google's token service could not be reached. Try again shortly."
        return ProviderError("SERVICE_UNAVAILABLE", message, retryable=True, detail=detail, vendor_text=text)
    message = (
        "There are no usable Google credentials. Check GOOGLE_APPLICATION_CREDENTIALS or "
        "provider.credentials, or set provider.access_token or provider.api_key."
    )
    return ProviderError("UPSTREAM_ERROR", message, detail=detail, vendor_text=text)

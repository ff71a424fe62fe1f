"""Works out the URL and the authorisation headers of a call to Vertex AI or to the Gemini API."""

import os
import re

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.user import User
from hal_engine.extras import needs
from hal_engine.providers.wire.keys import key_for

_NAME = re.compile(r"[\w@:-]+([./][\w@:-]+)*", re.ASCII)
_GEMINI_METHOD = "streamGenerateContent?alt=sse"


class GeminiAddress:
    """The Gemini API, which takes a key from Google AI Studio."""

    def __init__(self, settings: ProviderSettings) -> None:
        _check_names(model=settings.model)
        in_environment = os.environ.get("GOOGLE_API_KEY") or os.environ.get("GEMINI_API_KEY", "")
        self._key = settings.api_key or in_environment.strip()
        if not self._key:
            raise ConfigError("provider.api_key is missing. Set it or GEMINI_API_KEY.")
        origin = settings.base_url or os.environ.get("GOOGLE_GEMINI_BASE_URL")
        root = _with_version(origin or "https://generativelanguage.googleapis.com", "v1beta")
        model = settings.model if "/" in settings.model else f"models/{settings.model}"
        self._url = f"{root}/{model}:{_GEMINI_METHOD}"

    async def for_call(self, user: User | None) -> tuple[str, dict[str, str]]:
        return self._url, {"x-goog-api-key": await key_for(self._key, user)}


class VertexAddress:
    """Gemini or Claude on Vertex AI."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._project, self._location = _project_and_location(settings)
        origin = settings.base_url or os.environ.get("GOOGLE_VERTEX_BASE_URL") or _origin(self._location)
        if settings.is_claude_on_vertex:
            publisher, version, self._method = "anthropic", "v1", "streamRawPredict"
        else:
            version = os.environ.get("GOOGLE_GENAI_API_VERSION") or "beta"
            publisher, version = "google", "v1beta1" if version == "beta" else version
            self._method = _GEMINI_METHOD
        self._root, self._model = _with_version(origin, version), _resource(settings.model, publisher)
        if not (settings.api_key or settings.access_token):
            with needs("vertex", "Signing in to Google"):
                from hal_engine.providers.vertex.identity import Identity
            self._identity = Identity(settings.credentials)

    async def for_call(self, user: User | None) -> tuple[str, dict[str, str]]:
        """Return the URL and the headers for one call."""
        settings, project, model = self._settings, self._project, self._model
        is_whole = model.startswith("projects/")
        if settings.api_key:
            headers = {"x-goog-api-key": await key_for(settings.api_key, user)}
        elif settings.access_token:
            headers = {"authorization": f"Bearer {await key_for(settings.access_token, user)}"}
        else:
            headers = await self._identity.headers()
            if not (project or is_whole):
                project = self._identity.project()
        if project and not is_whole:
            model = f"projects/{project}/locations/{self._location}/{model}"
        return f"{self._root}/{model}:{self._method}", headers


def _origin(location: str) -> str:
    if location == "global":
        return "https://aiplatform.googleapis.com"
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{location}-aiplatform.googleapis.com"


def _with_version(origin: str, version: str) -> str:
    return f"{origin.rstrip('/').removesuffix(f'/{version}')}/{version}"


def _resource(model: str, publisher: str) -> str:
    """A model's path under its project and location. It may be given as `NAME` or `PUBLISHER/NAME`."""
    if model.startswith(("projects/", "publishers/", "models/", "endpoints/")):
        return model
    if "/" in model:
        publisher, model = model.split("/", 1)
    return f"publishers/{publisher}/models/{model}"


def _project_and_location(settings: ProviderSettings) -> tuple[str | None, str]:
    """The project and the location. Raises ConfigError if the settings cannot make an address."""
    project = settings.project or os.environ.get("GOOGLE_CLOUD_PROJECT") or None
    location = settings.location or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
    _check_names(model=settings.model, project=project, location=location)
    if settings.api_key:
        settings.refuse("access_token", because="provider.api_key is set too")
        if not (settings.project or settings.location or settings.is_claude_on_vertex):
            return None, "global"  # This is Vertex's express mode.
    if not project and (settings.api_key or settings.access_token):
        raise ConfigError("provider.project is missing. Set it or GOOGLE_CLOUD_PROJECT.")
    return project, location


def _check_names(**names: str | None) -> None:
    for key, value in names.items():
        if value and not _NAME.fullmatch(value):
            raise ConfigError(f"provider.{key} must be an id as Google's URLs have it, not {value!r}.")

"""Works out where a call goes. Azure has several layouts of address, and its portal shows them all."""

import re
from typing import Literal

from yarl import URL

from hal_engine.providers.openai.quirks import AZURE_HOSTS

Api = Literal["responses", "chat"]

PATHS: dict[Api, str] = {"chat": "/chat/completions", "responses": "/responses"}
_FIRST_VERSION_WITH_RESPONSES = "2025-03"
_AZURE_PATH = re.compile(r"(?:(?P<gateway>.*)/openai(?:/deployments/(?P<deployment>[^/]+))?)?")


class Address:
    def __init__(self, base_url: str, model: str) -> None:
        self._url = URL(base_url)
        self._path = self._url.path.rstrip("/")
        self.api = next((api for api, path in PATHS.items() if self._path.endswith(path)), None)
        """The API that the address names, if it was given whole."""
        if self.api:
            self._path = self._path.removesuffix(PATHS[self.api])
        self.is_azure = "api-version" in self._url.query or bool(re.search(AZURE_HOSTS, self._url.host or ""))
        self._azure = _AZURE_PATH.fullmatch(self._path) if self.is_azure else None
        self.model = (self._azure and self._azure["deployment"]) or model
        """The deployment in the address, or else the model's name."""

    def url(self, api: Api) -> str:
        path, query = self._path, dict(self._url.query)
        if self._azure:
            path = f"{self._azure['gateway'] or ''}/openai"
            version = query.get("api-version", "")
            if not version[:1].isdigit():
                path += "/v1"
            elif api == "chat":
                path += f"/deployments/{self.model}"
            elif version < _FIRST_VERSION_WITH_RESPONSES:
                path += "/v1"
                del query["api-version"]
        return str(self._url.with_path(path + PATHS[api]).with_query(query))

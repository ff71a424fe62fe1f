"""Lets botocore validate, serialise and sign a call, and intercepts the request just before it is sent."""

import os
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies, validate_region_name

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire import failures

_SERVICE = "bedrock-runtime"


@dataclass(frozen=True, slots=True)
class Signed:
    url: str
    headers: dict[str, str]
    body: bytes
    tls: ssl.SSLContext
    proxy: str | None


class _Intercepted(Exception):
    def __init__(self, request: AWSPreparedRequest) -> None:
        self.request = request


class Signer:
    """Signs calls. It looks up credentials at the first call, and never if an API key is used instead."""

    def __init__(self, settings: ProviderSettings, *, has_key: bool) -> None:
        self._settings, self._has_key = settings, has_key
        self._session = botocore.session.Session()
        self._lock = threading.Lock()
        self._call: Callable[..., object] | None = None
        try:
            configured = self._session.get_config_variable("region")
            self._region = settings.region or os.environ.get("AWS_REGION") or configured
            validate_region_name(self._region)
            self._tls = ssl.create_default_context(
                cafile=self._session.get_config_variable("ca_bundle") or get_cert_path(True)
            )
        except BotoCoreError as error:
            raise ConfigError(f"The AWS configuration cannot be used: {error}") from None
        except OSError:
            raise ConfigError(
                "AWS_CA_BUNDLE, or the profile's ca_bundle, is no file of certificates."
            ) from None
        if not self._region:
            raise ConfigError("provider.region is missing. Set it or AWS_REGION, as in us-east-1.")
        if settings.extra:
            self._check_extra()

    def sign(self, parameters: JsonObject) -> Signed:
        """Sign a call. This blocks, since credentials may have to be fetched. Raises ProviderError."""
        try:
            self._client()(**parameters)
        except _Intercepted as intercepted:
            request = intercepted.request
            headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in request.headers.items()}
            return Signed(request.url, headers, cast(bytes, request.body), self._tls, self._proxy)
        except ParamValidationError:
            raise failures.refused(400, {"type": "ParamValidationError"}) from None
        except (BotoCoreError, ClientError, RuntimeError) as error:  # RuntimeError means expired credentials.
            if isinstance(error, NoCredentialsError):
                self._call = None  # A botocore client never looks for credentials again, so make a new one.
            message = "No usable AWS credentials were found. Give the server some, or set provider.api_key."
            raise ProviderError("UPSTREAM_ERROR", message, detail=type(error).__name__) from None
        raise AssertionError("botocore did not hand over its request")

    def _check_extra(self) -> None:
        shape = self._session.get_service_model(_SERVICE).operation_model("ConverseStream").input_shape
        if unknown := sorted(self._settings.extra.keys() - getattr(shape, "members", {}).keys()):
            raise ConfigError(
                f"provider.extra.{unknown[0]} is not a parameter of ConverseStream. "
                "A model's own fields go in provider.extra.additionalModelRequestFields."
            )

    def _client(self) -> Callable[..., object]:
        with self._lock:
            if (call := self._call) is None:
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": 1},
                    signature_version=UNSIGNED if self._has_key else "v4",
                )
                client = self._session.create_client(
                    _SERVICE, self._region, endpoint_url=self._settings.base_url, config=config
                )
                client.meta.events.register("before-sign", self._add_headers)
                client.meta.events.register("before-send", _intercept)
                url = client.meta.endpoint_url
                self._proxy = get_environ_proxies(url).get(urlsplit(url).scheme)
                call = self._call = client.converse_stream  # type: ignore[attr-defined]
            return call

    def _add_headers(self, request: AWSRequest, **_: object) -> None:
        for name, value in self._settings.headers.items():
            del request.headers[name]
            request.headers[name] = value


def _intercept(request: AWSPreparedRequest, **_: object) -> None:
    raise _Intercepted(request)

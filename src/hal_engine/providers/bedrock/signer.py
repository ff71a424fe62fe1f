"""Has botocore validate, serialise and sign a call, which we then send ourselves."""

import os
import ssl
import threading
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.httpsession import get_cert_path
from botocore.model import OperationModel
from botocore.serialize import create_serializer
from botocore.utils import get_environ_proxies, validate_region_name

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire import failures

_SERVICE = "bedrock-runtime"
_OPERATION = "ConverseStream"


@dataclass(frozen=True, slots=True)
class Signed:
    url: str
    headers: dict[str, str]
    body: bytes
    tls: ssl.SSLContext
    proxy: str | None


@dataclass(frozen=True, slots=True)
class _Endpoint:
    url: str
    region: str
    proxy: str | None
    operation: OperationModel


class Signer:
    """Signs calls. It looks up credentials at the first call, and never if an API key is used instead."""

    def __init__(self, settings: ProviderSettings, *, has_key: bool) -> None:
        self._settings, self._has_key = settings, has_key
        self._lock = threading.Lock()
        self._endpoint: _Endpoint | None = None
        try:
            self._session = _configured_session(settings.credentials)
            self._identity = cast(boto3.Session | None, settings.credentials) or self._session
            self._region = (
                settings.region
                or getattr(settings.credentials, "region_name", None)
                or os.environ.get("AWS_REGION")
                or self._session.get_config_variable("region")
            )
            validate_region_name(self._region)
            bundle = self._session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
            self._tls = ssl.create_default_context(cafile=bundle or get_cert_path(True))
        except BotoCoreError as error:
            raise ConfigError(f"The AWS configuration cannot be used: {error}") from None
        except OSError:
            raise ConfigError(
                "AWS_CA_BUNDLE, REQUESTS_CA_BUNDLE or the profile's ca_bundle is no file of certificates."
            ) from None
        if not self._region:
            raise ConfigError("provider.region is missing. Set it or AWS_REGION, as in us-east-1.")
        if settings.extra:
            self._check_extra()

    def sign(self, parameters: JsonObject) -> Signed:
        """Sign a call. This blocks, since credentials may have to be fetched. Raises ProviderError."""
        endpoint = self._find_endpoint()
        service = endpoint.operation.service_model
        try:
            call = create_serializer(service.protocol).serialize_to_request(parameters, endpoint.operation)
        except ParamValidationError as error:
            raise failures.refused(400, {"type": "ParamValidationError"}, str(error)) from None
        url, body = endpoint.url + call["url_path"], call["body"]
        request = AWSRequest("POST", url, call["headers"], body)
        for name, value in self._settings.headers.items():
            del request.headers[name]
            request.headers[name] = value
        if not self._has_key:
            SigV4Auth(self._credentials(), service.signing_name, endpoint.region).add_auth(request)
        return Signed(url, dict(request.headers.items()), body, self._tls, endpoint.proxy)

    def _credentials(self) -> ReadOnlyCredentials:
        """The current credentials. botocore refreshes those of a role or a login as they near their end."""
        try:
            with self._lock:
                credentials = self._identity.get_credentials()
            if credentials is None:
                raise NoCredentialsError
            return credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:  # RuntimeError means expired credentials.
            message = "No usable AWS credentials were found. Give the server some, or set provider.api_key."
            detail = type(error).__name__
            raise ProviderError("UPSTREAM_ERROR", message, detail=detail, vendor_text=str(error)) from None

    def _find_endpoint(self) -> _Endpoint:
        """Ask a botocore client, which knows partitions, FIPS endpoints and `AWS_ENDPOINT_URL`."""
        with self._lock:
            if self._endpoint is None:
                config, base_url = Config(signature_version=UNSIGNED), self._settings.base_url
                try:
                    client = self._session.create_client(
                        _SERVICE, self._region, endpoint_url=base_url, config=config
                    )
                except (BotoCoreError, ValueError) as error:
                    raise failures.refused(404, {}, str(error), address="provider.region") from None
                url = client.meta.endpoint_url.rstrip("/")
                proxy = get_environ_proxies(url).get(urlsplit(url).scheme)
                operation = client.meta.service_model.operation_model(_OPERATION)
                self._endpoint = _Endpoint(url, client.meta.region_name, proxy, operation)
            return self._endpoint

    def _check_extra(self) -> None:
        shape = self._session.get_service_model(_SERVICE).operation_model(_OPERATION).input_shape
        if unknown := sorted(self._settings.extra.keys() - getattr(shape, "members", {}).keys()):
            raise ConfigError(
                f"provider.extra.{unknown[0]} is not a parameter of ConverseStream. "
                "A model's own fields go in provider.extra.additionalModelRequestFields."
            )


def _configured_session(given: object) -> botocore.session.Session:
    """The session that has the AWS settings, such as the endpoint and the certificates to trust."""
    if given is None:
        return botocore.session.Session()
    if isinstance(given, botocore.session.Session):
        return given
    if isinstance(given, boto3.Session):
        has_profile = given.profile_name in given.available_profiles
        return botocore.session.Session(profile=given.profile_name if has_profile else None)
    raise ConfigError(
        f"provider.credentials must be a boto3.Session for Bedrock, not a {type(given).__name__}."
    )

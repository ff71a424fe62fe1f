"""`hal check --connect`, which tries each model, the store, the broker and each MCP server once."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, nullcontext
from functools import partial
from uuid import uuid4

from pydantic import BaseModel

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.broker import Broker
from hal_engine.core.errors import ConfigError, HalError, ProviderError
from hal_engine.core.messages import Text, Usage, UserMessage
from hal_engine.core.provider import Provider, Request
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.store import SessionStore
from hal_engine.core.user import User
from hal_engine.databases.remote import Remote
from hal_engine.diagnostics import failure_detail, log_failure, working_on
from hal_engine.factory import broker_for, opened
from hal_engine.host import Kernel, ModelSource, Probe
from hal_engine.providers import build_provider
from hal_engine.providers.wrappers.closing import close
from hal_engine.stores import open_store

_ONE_ATTEMPT = {"retries": 0, "cache": False, "fallbacks": [], "routes": []}
_ECHO_SECONDS = 0.2
_DATABASE_REMEDIES = (
    (
        r"Authentication|InvalidPassword|InvalidAuthorization",
        "Check the user and the password in the address.",
    ),
    (r"InvalidCatalogName", "Create the database, or correct its name in the address."),
    (r"InsufficientPrivilege|NoPermission", "Give this user the right that it lacks."),
    (r"ReadOnly", "Use the address of the primary, not of a replica."),
    (r"SSL|certificate", "Check the address's TLS options, and the server's certificate."),
    (r"cannot use (PostgreSQL|Redis)", "Check the address's host and port, and that the server is up."),
)


async def try_connections(kernel: Kernel, user: User, seconds: float) -> bool:
    """Try them all at once, and print a line for each. Returns whether all work."""
    settings = kernel.settings
    probes: dict[str, Probe] = {
        key: partial(_try_model, kernel, key, source) for key, source in _models(settings, "")
    }
    probes["session_store"] = partial(_try_store, settings.session_store)
    if broker := broker_for(settings):
        probes["broker"] = partial(_try_broker, broker, settings.broker or settings.session_store)
    probes |= kernel.probes
    all_work = True
    with working_on(**kernel.sessions.runtime.subject()):
        async with asyncio.TaskGroup() as group:
            attempts = {
                name: group.create_task(_attempt(name, each, user, seconds)) for name, each in probes.items()
            }
            for name, attempt in attempts.items():
                works, outcome = await attempt
                all_work = all_work and works
                print(f"{'ok' if works else 'FAILED':<7}{name}: {outcome}", flush=True)
    return all_work


async def _attempt(name: str, probe: Probe, user: User, seconds: float) -> tuple[bool, str]:
    try:
        return True, await probe(user, seconds)
    except ProviderError as error:
        detail = failure_detail(error)
        if error.vendor_text and detail == error.detail:
            detail += "; log_error_text: true shows the provider's own words"
        return False, f"{error.message} ({detail})" if detail else error.message
    except (ConfigError, HalError) as error:
        return False, " ".join(str(error).removeprefix(f"{name}: ").split())
    except TimeoutError:
        return (
            False,
            f"It did not answer in {seconds:g} seconds. Check its address or command, or raise --timeout.",
        )
    except Exception as error:
        log_failure(name, error)
        return False, f"It raised {type(error).__name__}. Set log_error_text: true to see the error's text."


def _models(value: object, key: str) -> Iterator[tuple[str, ModelSource]]:
    """Every model in the settings, with its key: fallbacks, routes, and those of agents and plugins too."""
    if isinstance(value, ProviderSettings | Provider):
        yield key, value
    if isinstance(value, BaseModel | Mapping):
        for name, inner in dict(value).items():
            if name not in ("use", "client", "state"):
                yield from _models(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from _models(inner, f"{key}[{index}]")


async def _try_model(kernel: Kernel, key: str, source: ModelSource, user: User, seconds: float) -> str:
    """Ask for one word, and hang up when the reply begins. The agent's tools are offered, and never run."""
    name = type(source).__name__
    if isinstance(source, ProviderSettings):
        name = type(source.use).__name__ if source.use else f"{source.type}:{source.model}".rstrip(":")
        source = source.model_copy(update=_ONE_ATTEMPT)
    owners = (
        n for n in kernel.agents if key.startswith("provider" if n == DEFAULT_AGENT else f"agents.{n}.")
    )
    tools = tuple(tool.spec for owner in owners for tool in kernel.agents[owner].tools().values())
    request = Request((UserMessage("Reply with the word OK."),), tools=tools, user=user)
    model = build_provider(source)
    try:
        async with asyncio.timeout(seconds), model.stream(request) as chunks:
            async for chunk in chunks:
                if type(chunk) is not Usage and chunk != Text(""):
                    return f"{name} answers"
    finally:
        await close(model)
    raise ConfigError(f"{name} sent nothing. A provider must end each reply with Finish.")


async def _try_store(given: str | SessionStore, user: User, seconds: float) -> str:
    store = open_store(given) if isinstance(given, str) else given
    with _naming_the_remedy():
        async with asyncio.timeout(seconds), opened(store):
            await store.read(str(uuid4()), 0, 1)
    return f"{type(store).__name__} answers"


async def _try_broker(broker: Broker, given: object, user: User, seconds: float) -> str:
    explained = Remote("broker", "Redis", given, 1).starting() if isinstance(given, str) else nullcontext()
    with _naming_the_remedy():
        async with asyncio.timeout(seconds), explained:
            await _hear_own_message(broker)
    return f"{type(broker).__name__} delivers"


async def _hear_own_message(broker: Broker) -> None:
    topic = f"check-{uuid4()}"  # No running server listens to this one.
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(opened(broker))
        messages = await stack.enter_async_context(broker.subscribe(topic))
        echo = asyncio.ensure_future(anext(messages))
        stack.push_async_callback(asyncio.wait, [echo])
        stack.callback(echo.cancel)
        while not echo.done():  # A broker may drop a message, as it does until the subscription holds.
            await broker.publish(topic, b"check")
            await asyncio.wait([echo], timeout=_ECHO_SECONDS)
        echo.result()


@contextmanager
def _naming_the_remedy() -> Iterator[None]:
    """Add what to do about a database's failure, since its driver gives only the cause."""
    try:
        yield
    except ConfigError as error:
        remedies = (remedy for words, remedy in _DATABASE_REMEDIES if re.search(words, str(error), re.I))
        raise ConfigError(f"{str(error).rstrip('.')}. {next(remedies, '')}") from None

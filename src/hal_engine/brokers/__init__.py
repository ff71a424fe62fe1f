"""The built-in broker, chosen by URL."""

from hal_engine.core.broker import Broker
from hal_engine.core.errors import ConfigError
from hal_engine.databases.address import Address
from hal_engine.extras import needs


def is_redis(url: str) -> bool:
    return Address.of("broker", url).is_redis


def open_broker(url: str) -> Broker:
    """Make the broker that a URL names, without any I/O.

    Raises ConfigError, which quotes no part of the URL, since any part may be a password.
    """
    if not is_redis(url):
        raise ConfigError("broker is not a supported URL. Use redis://HOST:6379 or rediss://HOST:6379.")
    with needs("redis", "A Redis broker"):
        from hal_engine.brokers.redis import RedisBroker

    return RedisBroker(url.strip())

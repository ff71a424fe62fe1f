"""Tools for testing code that is built on HAL Engine. None of them needs pytest."""

from hal_engine.testing.client import ChatClient, Reply
from hal_engine.testing.stores import STORE_CHECKS, StoreCheck

__all__ = ["STORE_CHECKS", "ChatClient", "Reply", "StoreCheck"]

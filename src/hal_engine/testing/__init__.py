"""Helpers for testing code that builds on HAL Engine."""

from hal_engine.testing.client import ChatClient, Reply
from hal_engine.testing.providers import PROVIDER_CHECKS, VENDOR_TEXT, Play, Vendor
from hal_engine.testing.stores import STORE_CHECKS

__all__ = ["PROVIDER_CHECKS", "STORE_CHECKS", "VENDOR_TEXT", "ChatClient", "Play", "Reply", "Vendor"]

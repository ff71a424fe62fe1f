from contextlib import AsyncExitStack

import pytest

from hal_engine.config.provider import ProviderSettings
from hal_engine.providers import build_provider


@pytest.fixture
async def connect(vendor_type):
    """`provider, vendor = await connect(*replies, **settings)`, for the module's `vendor_type`.

    The test fails if the vendor objected to a request.
    """
    async with AsyncExitStack() as stack:

        async def start(*replies, server=vendor_type, **settings):
            vendor = await stack.enter_async_context(server(replies))
            provider = build_provider(ProviderSettings(**vendor.settings(**settings)))
            stack.push_async_callback(provider.aclose)
            stack.callback(lambda: vendor.objections and pytest.fail(str(vendor.objections)))
            return provider, vendor

        yield start

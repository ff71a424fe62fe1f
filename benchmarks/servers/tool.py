"""The tool that every Python server has in the `tool` workload, and in no other."""

import os

HAS_TOOL = bool(os.environ.get("HAS_TOOL"))


async def look_up_order(number: int) -> str:
    """Look an order up."""
    return status_of(number)


def status_of(number: int) -> str:
    return f"Order {number} has shipped."


TOOLS = [look_up_order] if HAS_TOOL else []

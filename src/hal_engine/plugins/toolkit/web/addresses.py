"""Decides which addresses a model may reach. This module does no I/O."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

# This range excludes the mapped, compatible and NAT64 forms of IPv4, and all local addresses.
_GLOBAL_UNICAST = ip_network("2000::/3")
# These are not public, but `is_global` accepts them in some or all Python releases.
_SPECIAL = (
    ip_network("168.63.129.16/32"),  # Azure's platform services
    ip_network("192.0.0.0/24"),  # Protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("2001::/23"),  # Protocol assignments, Teredo among them
    ip_network("2002::/16"),  # 6to4
    ip_network("3fff::/20"),  # Documentation
)
_ISATAP = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")
_NUMBER = re.compile(r"\d+|0x[\da-f]*", re.IGNORECASE)


def is_public(address: Address) -> bool:
    """Whether an address is on the public internet. An IPv6 address that embeds an IPv4 one never is."""
    if isinstance(address, IPv6Address) and (
        address not in _GLOBAL_UNICAST or address.scope_id or address.packed[8:12] in _ISATAP
    ):
        return False
    return address.is_global and not address.is_multicast and not any(address in each for each in _SPECIAL)


def literal(host: str) -> Address | None:
    """Return the IP address that a URL's host spells out, or None if the host is a name.

    Raises ValueError for a spelling such as `0x7f.1`, which parsers disagree about.
    """
    is_numeric = ":" in host or _NUMBER.fullmatch(host.rstrip(".").rpartition(".")[2])
    return ip_address(host) if is_numeric else None


def may_reach(host: str, address: Address, allow_private: Sequence[str]) -> bool:
    return is_public(address) or any(
        address in ip_network(allowed) if "/" in allowed else allowed == host.removesuffix(".")
        for allowed in allow_private
    )

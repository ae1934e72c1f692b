"""Which addresses may be connected to: the public ones, and those that the programmer allowed. No I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from tierline.core.errors import UsageError

_HOST = re.compile(r"([a-z0-9_-]+\.)*[a-z_][a-z0-9_-]*")
_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Not public, though `is_global` says so in some or all versions of Python. The last is Azure's service for its guests.
_NON_PUBLIC_NETWORKS = [
    ip_network(net) for net in ("192.0.0.0/24", "192.88.99.0/24", "224.0.0.0/4", "3fff::/20", "168.63.129.16")
]


class IPAddressPolicy:
    def __init__(self, allowed: bool | Iterable[str]) -> None:
        self._allows_all = allowed is True
        self._hosts: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        if isinstance(allowed, str):
            raise UsageError(f"allow_private takes True, False or a list, as in [{allowed!r}].")
        for entry in () if isinstance(allowed, bool) else allowed:
            self._allow(str(entry))

    def allows_host(self, host: str) -> bool:
        """Whether `host`, in ASCII, is allowed whatever its addresses are."""
        return self._allows_all or host.lower().removesuffix(".") in self._hosts

    def allows_address(self, address: str) -> bool:
        """Whether a numeric address may be connected to. What cannot be read as one may not."""
        try:
            ip = ip_address(address)
        except ValueError:
            return False
        if isinstance(ip, IPv6Address):
            ip = ip.ipv4_mapped or ip
        return self._allows_all or _is_public(ip) or any(ip in network for network in self._networks)

    def _allow(self, entry: str) -> None:
        with suppress(ValueError):
            self._networks.append(ip_network(entry))
            return
        with suppress(UnicodeError):
            if _HOST.fullmatch(host := entry.encode("idna").decode().lower().removesuffix(".")):
                self._hosts.add(host)
                return
        raise UsageError(
            f"allow_private cannot hold {entry!r}. Give a host, an address or a network, with no scheme, port or "
            "wildcard, as in wiki.example.com, 10.1.2.3 or 10.1.0.0/16."
        )


def _is_public(ip: IPv4Address | IPv6Address) -> bool:
    if isinstance(ip, IPv6Address):
        # A gateway passes these on to the IPv4 address that they hold.
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.sixtofour
        if inner:
            return _is_public(inner)
        if ip not in _UNICAST:
            return False
    return ip.is_global and not any(ip in network for network in _NON_PUBLIC_NETWORKS)

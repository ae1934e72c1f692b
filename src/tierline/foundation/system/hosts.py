"""Tells whether a host name is loopback. It goes by the name alone, with no DNS lookup."""

import ipaddress


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"

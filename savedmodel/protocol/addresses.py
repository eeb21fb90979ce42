"""Which hosts are this machine, and so may get a token without TLS."""

import ipaddress


def is_loopback(host: str) -> bool:
    """By its spelling alone: where another name leads is up to whoever controls its DNS."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False

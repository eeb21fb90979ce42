"""Finds and drops the connection behind a call, which the gRPC library offers no way to do."""

import contextlib
import os
import socket
import stat
import urllib.parse


def address_of(peer: str) -> tuple[str, int | None]:
    """From the likes of `ipv6:%5B::1%5D:5000`. A Unix socket's peer is on this host, and has no port."""
    kind, _, address = urllib.parse.unquote(peer).partition(":")
    if kind == "unix":
        return "localhost", None
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port) if port.isdigit() else None


def drop(peer: str, local_port: int) -> None:
    """Shut down this process's TCP connection from `peer`, so that the library ends its calls."""
    wanted = address_of(peer)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            # A duplicate, because the library may close its own at any time.
            with socket.socket(fileno=os.dup(descriptor)) as connection:
                if connection.family != socket.AF_UNIX and connection.getsockname()[1] == local_port:
                    host, port, *_ = connection.getpeername()
                    if (host.removeprefix("::ffff:"), port) == wanted:
                        connection.shutdown(socket.SHUT_RDWR)

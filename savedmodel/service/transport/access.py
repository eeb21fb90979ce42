"""Who may be answered, over HTTP and gRPC."""

import functools
import hmac
import re
from collections.abc import Mapping

from savedmodel.protocol.addresses import is_loopback
from savedmodel.protocol.errors import ServiceError
from savedmodel.service.settings import Settings

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:/@\[\]\s]+?)\.?)(?::[0-9]*)?")


class Rejection(Exception):
    """An HTTP answer other than 200."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, dict(headers or {})


def _host_of(authority: str) -> str:
    """Without its port, brackets or last dot. "" if it is malformed."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else ""


def _allowed_host(name: str) -> str:
    if host := _host_of(name) or _host_of(f"[{name}]"):
        return host
    raise ServiceError(f"--allow-host takes a name such as models.example, not {name!r}.")


def _is_local_or_among(allowed: frozenset[str], authority: str) -> bool:
    host = _host_of(authority)
    return is_loopback(host) or host in allowed


def check_token_has_tls(settings: Settings) -> None:
    """Raises if clients on other hosts would have to send the token in the clear."""
    if not settings.token or settings.allow_token_without_tls or is_loopback(settings.host):
        return
    grpc = settings.grpc
    for is_plain, options in (
        (settings.port is not None and not settings.tls, "--cert and --key"),
        (grpc and grpc.port is not None and not grpc.read_tls, "--grpc-cert, or --ssl_config_file"),
    ):
        if is_plain:
            raise ServiceError(
                f"--host {settings.host!r} is not a loopback address, so the token needs TLS. "
                f"Give {options}. If a proxy or the network encrypts the traffic, pass --insecure."
            )


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._is_local = is_loopback(settings.host)
        self._token, self._allow_anonymous = settings.token, settings.allow_anonymous
        self._allow_any_origin = settings.cors
        allowed = frozenset(map(_allowed_host, settings.allowed_hosts))
        self._is_allowed = functools.lru_cache(functools.partial(_is_local_or_among, allowed))
        if not (self._is_local or self._token or self._allow_anonymous):
            raise ServiceError(
                f"--host {settings.host!r} is not a loopback address, so it needs a bearer token. "
                "Give one with --token-file, or answer anyone with --allow-anonymous."
            )

    def check(self, headers: Mapping[str, str], *, is_probe: bool = False) -> None:
        """For any HTTP request. A probe tells nothing but whether the server is up, and needs no token."""
        if self._is_local:
            # A web page can reach loopback through a name of its own, or post to it from its own origin.
            if not self._is_allowed(headers.get("Host", "localhost")):
                raise Rejection(403, "the Host header is not a local name. See --allow-host.")
            if not self._allow_any_origin:
                self._check_origin(headers.get("Origin"))
        if not is_probe:
            self.check_token(headers.get("Authorization", ""))

    def check_token(self, authorization: str) -> None:
        if not self._allow_anonymous:
            self._require_token(authorization)

    def check_change(self, peer_host: str, authorization: str = "", origin: str | None = None) -> None:
        """A request that changes what is served needs the token, or, where there is none, a local sender."""
        if self._token:
            self._require_token(authorization)
        elif is_loopback(peer_host):
            self._check_origin(origin)
        else:
            raise Rejection(
                403, "only this machine may change what is served, unless there is a --token-file."
            )

    def _require_token(self, authorization: str) -> None:
        if self._token:
            scheme, _, given = authorization.partition(" ")
            matches = hmac.compare_digest(given.strip().encode(errors="replace"), self._token.encode())
            if scheme.lower() != "bearer" or not matches:
                raise Rejection(401, "the bearer token is missing or wrong.", {"WWW-Authenticate": "Bearer"})

    def _check_origin(self, origin: str | None) -> None:
        if origin is not None and not self._is_allowed(origin.partition("://")[2]):
            raise Rejection(403, "the Origin header is not a local name. See --allow-host.")

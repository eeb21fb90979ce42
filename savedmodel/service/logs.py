"""Log lines on standard error, as text or as JSON. Either way a record is one line."""

import datetime
import json
import logging

from formats.errors import printable

log = logging.getLogger("savedmodel.service")
_FIELDS = (
    *("event", "model", "version"),
    *("url", "socket", "grpc", "grpc_socket"),
    *("peer", "method", "path", "status", "seconds"),
)
_MOST_PATH_CHARACTERS = 500


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{_time_of(record)} {record.levelname.lower()} {printable(super().format(record).rstrip())}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, message = record.levelname.lower(), super().format(record).rstrip()
        fields = {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        return json.dumps({"time": _time_of(record), "level": level, "message": message, **fields})


def _time_of(record: logging.LogRecord) -> str:
    return datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")


def configure(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)


def is_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers)


def log_request(
    *, peer: str, method: str, path: str, status: int | str, seconds: float, model: str, version: int | None
) -> None:
    """A line of the access log. `model` is "" unless the request names one that is served."""
    path = path[:_MOST_PATH_CHARACTERS]
    fields: dict[str, object] = {
        "event": "request",
        "peer": peer,
        "method": method,
        "path": path,
        "status": status,
    }
    fields |= {"seconds": round(seconds, 6), "model": model or None, "version": version}
    answered_by = "" if version is None else f" from version {version}"
    log.info(
        "%s %s %s: %s%s in %.1f ms", peer, method, path, status, answered_by, seconds * 1e3, extra=fields
    )

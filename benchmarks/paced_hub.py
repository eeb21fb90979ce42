"""One repository of a Hub on loopback, behind a link of a chosen speed."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

NAME, _COMMIT = "org/name", "1" * 40
_BURST_BYTES = 1 << 20


class PacedHub(ThreadingHTTPServer):
    bytes_per_second = float("inf")
    """Of all connections together."""

    def __init__(self, directory: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.files = {x.name: (x, hashlib.sha256(x.read_bytes()).hexdigest()) for x in directory.iterdir()}
        self._link, self._free_at = threading.Lock(), 0.0

    def pace(self, count: int) -> None:
        with self._link:
            self._free_at = due = max(self._free_at, time.monotonic() - 0.02) + count / self.bytes_per_second
        time.sleep(max(0, due - time.monotonic()))

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: PacedHub
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        name = self.path.rpartition("/")[2]
        if re.fullmatch(rf"/api/models/{NAME}(/revision/\w+)?(\?.*)?", self.path):
            siblings = [_described(name, *each) for name, each in self.server.files.items()]
            body = json.dumps({"id": NAME, "sha": _COMMIT, "siblings": siblings}).encode()
            self._begin(200, len(body))
            self.wfile.write(body)
        elif self.path.startswith(f"/{NAME}/resolve/") and name in self.server.files:
            self._send(*self.server.files[name])
        else:
            self._begin(404, 0, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _begin(self, status: int, length: int, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": length, "X-Repo-Commit": _COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, path: Path, sha256: str) -> None:
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, path.stat().st_size)
        self._begin(206 if wanted else 200, end - start, {"ETag": sha256})
        with path.open("rb") as file:
            for offset in range(start, end, _BURST_BYTES) if self.command == "GET" else ():
                self.server.pace(count := min(_BURST_BYTES, end - offset))
                self.connection.sendfile(file, offset, count)

    def log_message(self, *arguments: Any) -> None:
        pass


def _described(name: str, path: Path, sha256: str) -> dict[str, Any]:
    size = path.stat().st_size
    large = {"size": size, "sha256": sha256, "pointerSize": 130} if name.endswith(".safetensors") else None
    return {"rfilename": name, "size": size, "lfs": large}

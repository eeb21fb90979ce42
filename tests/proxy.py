"""An HTTP proxy on loopback that adds latency and faults, and records what it is asked."""

import contextlib
import fcntl
import http.client
import os
import random
import re
import socket
import socketserver
import struct
import threading
import time
import weakref
from typing import NamedTuple

FAULTS = ("reset", "short", 503)
_PIPE_BYTES = 1 << 20


class Request(NamedTuple):
    method: str
    target: str
    headers: http.client.HTTPMessage

    @property
    def range(self):
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return found and range(int(found[1]), int(found[2]) + 1)


def failing(share, seed=0):
    """A rule that spoils this share of the requests."""
    generator = random.Random(seed)
    return lambda request: generator.choice(FAULTS) if generator.random() < share else None


class Proxy(socketserver.ThreadingTCPServer):
    """`rule(request)` may block, and returns what happens to the request:

    None: it is passed on. A status, or a tuple of it, a body and any headers: that is the answer.
    "reset": the connection is reset first. "lost": it is reset once the server has acted.
    "short": the answer's body is cut.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream_port=None, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream_port, self.latency = upstream_port, latency
        self.rule = lambda request: None
        self.requests, self.faults = [], []
        self._connections = weakref.WeakSet()
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
        # Clients keep connections alive, which would leave their threads and descriptors to later tests.
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def process_request(self, request, client_address):
        self._connections.add(request)
        super().process_request(request, client_address)


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self._upstream = self._fault = None
        with contextlib.suppress(OSError):
            while (line := self.rfile.readline()) and self._serve(line):
                pass
        if self._upstream:
            with contextlib.suppress(OSError):
                self._upstream.shutdown(socket.SHUT_RDWR)
            self._answering.join()
            self._upstream.close()

    def _serve(self, line):
        """Whether the connection stays open."""
        headers = http.client.parse_headers(self.rfile)
        body = self.rfile.read(int(headers.get("Content-Length", 0)))
        request = Request(*line.decode().split()[:2], headers)
        self.server.requests.append(request)
        self._fault = fault = self.server.rule(request)
        if fault:
            self.server.faults.append(fault)
        time.sleep(self.server.latency)
        if fault == "reset":
            self._reset()
            return False
        if isinstance(fault, int | tuple):
            status, text, *more = fault if isinstance(fault, tuple) else (fault, b"")
            answer = {"Content-Length": len(text)} | dict(*more)
            fields = "".join(f"{name}: {value}\r\n" for name, value in answer.items())
            head = f"HTTP/1.1 {status} Fault\r\n{fields}\r\n".encode()
            self.wfile.write(head + (b"" if request.method == "HEAD" else text))
            return True
        if not self._upstream:
            self._upstream = socket.create_connection(("127.0.0.1", self.server.upstream_port))
            self._upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._answering = threading.Thread(target=self._pass_answers, daemon=True)
            self._answering.start()
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._upstream.sendall(line + fields.encode("latin-1") + b"\r\n" + body)
        return True

    def _pass_answers(self):
        # Through a pipe, the bytes are not copied, which leaves the cores to what is being measured.
        source, sink = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with contextlib.suppress(OSError):
            while count := os.splice(self._upstream.fileno(), sink, _PIPE_BYTES):
                if self._fault == "lost":
                    break
                if self._fault == "short":
                    head, gap, body = os.read(source, count).partition(b"\r\n\r\n")
                    self.wfile.write(head + gap + body[: len(body) // 2])
                    break
                while count:
                    count -= os.splice(source, self.connection.fileno(), count)
            self.connection.shutdown(socket.SHUT_RDWR)
        os.close(source)
        os.close(sink)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()

"""Messages over a socket pair. Both ends are the service's own processes, so each trusts the other's pickles.

A frame is a length, a pickle of the message and the sizes of its parts, and then the parts. A part is a run
of bytes of any size. The front keeps it as a list of chunks, since joining them would hold up its loop.
"""

import asyncio
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

MessagePart: TypeAlias = Sequence[bytes | memoryview]

_LENGTH = struct.Struct("<I")
_CHUNK_BYTES = 256 << 10
_MOST_DESCRIPTORS = 253  # Linux's limit for one message


def size_of(part: MessagePart) -> int:
    return sum(map(len, part))


def _frame(message: object, parts: Sequence[MessagePart]) -> deque[bytes | memoryview]:
    sizes = list(map(size_of, parts))
    head = pickle.dumps((message, sizes), pickle.HIGHEST_PROTOCOL)
    chunks = [_LENGTH.pack(len(head)) + head, *(chunk for part in parts for chunk in part)]
    return deque([b"".join(chunks)] if sum(sizes) < _CHUNK_BYTES else chunks)


class ChildEnd:
    """Every method blocks."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def receive(self) -> tuple[Any, list[bytes], list[int]]:
        """A message, its parts and its descriptors. Raises EOFError once the front has gone."""
        start, descriptors, _, _ = socket.recv_fds(self._connection, _LENGTH.size, _MOST_DESCRIPTORS)
        (length,) = _LENGTH.unpack(start + self._read(_LENGTH.size - len(start)))
        message, sizes = pickle.loads(self._read(length))
        return message, list(map(self._read, sizes)), descriptors

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._connection.recv(count - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data

    def send(self, message: object, parts: list[MessagePart]) -> None:
        """This empties `parts`, so that each chunk is freed here as the front gets it."""
        chunks = _frame(message, parts)
        parts.clear()
        while chunks:
            self._connection.sendall(chunks.popleft())


class FrontEnd:
    """Nothing blocks, and each turn of the loop moves at most one chunk each way.

    `on_loss` is told whether the child went before it had read all that was sent.
    """

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Any, list[MessagePart]], None],
        on_loss: Callable[[bool], None],
    ) -> None:
        self._connection, self._on_message, self._on_loss = connection, on_message, on_loss
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[bytes | memoryview] = deque()
        self._received, self._position = b"", 0
        self._parser = self._parse()
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._read)

    def send(
        self, message: object, parts: Sequence[MessagePart] = (), descriptors: Sequence[int] = ()
    ) -> None:
        """The child has read the last message, so the socket is empty and takes the descriptors now."""
        self._unsent = _frame(message, parts)
        self._write(descriptors)
        if self._unsent:
            self._loop.add_writer(self._connection.fileno(), self._write_rest)

    def _write(self, descriptors: Sequence[int] = ()) -> None:
        chunk, connection = self._unsent.popleft(), self._connection
        try:
            sent = (
                socket.send_fds(connection, [chunk], descriptors) if descriptors else connection.send(chunk)
            )
        except BlockingIOError:
            sent = 0
        except OSError:
            self._unsent.clear()
            self._loop.remove_reader(connection.fileno())  # its end of file would hide that this was unread
            self._loop.call_soon(self._lose, True)
            return
        if sent < len(chunk):
            self._unsent.appendleft(memoryview(chunk)[sent:])

    def _write_rest(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._connection.fileno())

    def _read(self) -> None:
        try:
            self._received, self._position = self._connection.recv(_CHUNK_BYTES), 0
        except BlockingIOError:
            return
        except OSError:  # a reset, which is how a socket that was closed with unread data ends
            self._lose(True)
            return
        if self._received:
            next(self._parser)
        else:
            self._lose(False)

    def _parse(self) -> Iterator[None]:
        """Pauses whenever it has used up what was received."""
        while True:
            yield from self._parse_frame()

    def _parse_frame(self) -> Iterator[None]:
        length: list[bytes] = []
        yield from self._take(_LENGTH.size, length)
        head: list[bytes] = []
        yield from self._take(_LENGTH.unpack(b"".join(length))[0], head)
        message, sizes = pickle.loads(b"".join(head))
        parts: list[list[bytes]] = [[] for _ in sizes]
        for size, part in zip(sizes, parts, strict=True):
            yield from self._take(size, part)
        self._on_message(message, [*parts])

    def _take(self, count: int, chunks: list[bytes]) -> Iterator[None]:
        while count:
            if self._position == len(self._received):
                yield
            chunks.append(self._received[self._position : self._position + count])
            self._position += len(chunks[-1])
            count -= len(chunks[-1])

    def _lose(self, was_unread: bool) -> None:
        if self._connection.fileno() >= 0:
            self.close()
            self._on_loss(was_unread)

    def close(self) -> None:
        self._loop.remove_reader(self._connection.fileno())
        self._loop.remove_writer(self._connection.fileno())
        self._connection.close()
        self._unsent.clear()
        self._parser = iter(())  # which frees a frame that was half read

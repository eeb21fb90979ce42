"""The Unix socket, over which clients get the shared memory itself."""

import asyncio
import contextlib
import grp
import os
import socket
import stat
from collections.abc import Iterator, Sequence

from formats.errors import CheckpointError
from savedmodel.protocol import wire
from savedmodel.protocol.errors import ServiceError
from savedmodel.service.transport.connections import BACKLOG, Connections
from savedmodel.service.transport.sessions import Sessions, send_error


@contextlib.contextmanager
def bound_socket(path: str, group: str | None) -> Iterator[socket.socket]:
    """Nobody can connect before it listens, so it is never open to more users than it should be."""
    group_id = None if group is None else _group_id(group)
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as cleanup:
        try:
            _clear_leftover(path)
            listener.bind(path)
            cleanup.callback(_remove_if_same, path, os.lstat(path))
            if group_id is not None:
                os.chown(path, -1, group_id)
            os.chmod(path, 0o600 if group_id is None else 0o660)
            listener.listen(BACKLOG)
        except CheckpointError:
            raise
        except OSError as error:
            raise ServiceError(f"cannot listen on it: {error.strerror or error}.", path=path) from None
        yield listener


def _group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ServiceError(f"there is no group {group!r}.") from None


def _clear_leftover(path: str) -> None:
    """Remove the socket of a server that was killed, and nothing else."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ServiceError("it exists, and is not a socket. Choose another path.", path=path)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            os.unlink(path)
            return
        except BlockingIOError:  # it listens, and is busy
            pass
    raise ServiceError("another server is listening on it.", path=path)


def _remove_if_same(path: str, bound: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        if os.path.samestat(os.lstat(path), bound):
            os.unlink(path)


class _SocketPeer:
    def __init__(self, writer: asyncio.StreamWriter, timeout: float) -> None:
        self._writer, self._timeout = writer, timeout
        # With no buffer to speak of, what has been written has also been sent when the connection closes.
        writer.transport.set_write_buffer_limits(0)

    async def write(self, data: bytes | memoryview) -> None:
        self._writer.write(data)
        try:
            async with asyncio.timeout(self._timeout):
                await self._writer.drain()
        except TimeoutError:
            raise ConnectionAbortedError from None

    def share(self, descriptors: Sequence[int], data: bytes) -> bytes:
        """Nothing has been written yet, so this cannot block."""
        try:
            with self._writer.get_extra_info("socket").dup() as connection:
                socket.send_fds(connection, [data[:1]], descriptors)
        except OSError as error:
            raise ServiceError(f"the server cannot share its memory: {error.strerror}.") from None
        return data[1:]


async def serve_connection(
    sessions: Sessions,
    connections: Connections,
    timeout: float,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    peer = _SocketPeer(writer, timeout)
    try:
        try:
            prefix = await reader.readexactly(wire.PREFIX_BYTES)
            frame = prefix + await reader.readexactly(sessions.request_size(prefix))
        except CheckpointError as error:
            await send_error(peer, error)
            return
        with connections.busy(writer.transport):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(sessions.answer(frame, peer)), group.create_task(_hang_up(reader))]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
    except (OSError, EOFError, asyncio.CancelledError):
        pass  # asyncio would log each of these, the last for every client at an exit
    finally:
        writer.transport.abort()


async def _hang_up(reader: asyncio.StreamReader) -> None:
    """A client sends nothing after its request, so the next event is its end."""
    with contextlib.suppress(OSError):
        await reader.read(1)

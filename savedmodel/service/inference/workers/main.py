"""The process that forks workers, and the life of each."""

import contextlib
import gc
import os
import pickle
import signal
import socket
from typing import NoReturn

import numpy as np

from savedmodel.service import logs
from savedmodel.service.inference import grpc_codec, rest  # noqa: F401 (here once, not in every worker)
from savedmodel.service.inference.workers import messages
from savedmodel.service.inference.workers.jobs import AttachedVersion, portable
from savedmodel.service.processes import child
from savedmodel.service.processes.channel import ChildEnd, MessagePart


def _fork_on_request(control: socket.socket) -> None:
    """Forks a worker for each socket that the front sends. When the front goes, this kills them all."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _ = np.ones((256, 256)) @ np.ones((256, 256))  # BLAS exits if its first buffer is refused, as in a call
    gc.freeze()  # a collection would copy the pages that the workers share
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            # If the fork fails, the front sees the socket close.
            with socket.socket(fileno=descriptors[0]) as connection, contextlib.suppress(OSError):
                if not os.fork():
                    control.close()
                    _live(ChildEnd(connection))
    os.killpg(os.getpid(), signal.SIGKILL)


def _live(channel: ChildEnd) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child.volunteer_for_oom_kill()
        channel.send(messages.Started(os.getpid()), [])
        versions: dict[int, AttachedVersion] = {}
        while True:
            channel.send(*_reply(versions, *channel.receive()))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        logs.log.exception("a call worker met an unexpected error")
    finally:
        os._exit(0)


def _reply(
    versions: dict[int, AttachedVersion],
    message: messages.Run | messages.Attach | messages.Detach,
    parts: list[bytes],
    descriptors: list[int],
) -> tuple[object, list[MessagePart]]:
    if isinstance(message, messages.Run):
        return versions[message.key].run(message, parts)
    if isinstance(message, messages.Detach):
        for key in message.keys:
            versions.pop(key).close()
        return message, []
    try:
        versions[message.key] = AttachedVersion(pickle.loads(parts[0], buffers=parts[1:]), descriptors)
    except Exception as error:
        reply = messages.Attached({}, portable(error))
    else:
        return messages.Attached(versions[message.key].signatures.missing_ops), []
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    gc.collect()  # which unmaps what the failed version had mapped
    return reply, []


if __name__ == "__main__":
    _fork_on_request(child.connect_to_front())

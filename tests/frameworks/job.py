"""The ranks of a `torch.distributed` or `jax.distributed` job, as real processes on loopback."""

import functools
import multiprocessing
import os
import socket
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

_PATIENCE = 300


class Job:
    """`job(function, *args)` runs a module-level function on every rank, and lists the results by rank.

    The ranks stay warm, and are forked from one process that has imported the frameworks.
    """

    def __init__(self, count, framework="torch"):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.checkpoint", "torch.distributed.fsdp", "jax"])
        self._pools = [ProcessPoolExecutor(1, context) for _ in range(count)]
        self._directory, self.pids = tempfile.TemporaryDirectory(), []
        self.pids = self(os.getpid)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        join, place = (_join_torch, self._directory.name) if framework == "torch" else (_join_jax, port)
        self._results([pool.submit(join, rank, count, place) for rank, pool in enumerate(self._pools)])

    def __call__(self, function, *args):
        return self._results([pool.submit(_call, function, *args) for pool in self._pools])

    def _results(self, futures):
        """After a failure the other ranks may wait for ever, so that ends the job."""
        done, pending = wait(futures, _PATIENCE, FIRST_EXCEPTION)
        if pending and wait(pending, 5).not_done:
            self.close()
        for future in done:
            future.result()
        return [future.result(0) for future in futures]

    def close(self):
        """Rank 0 goes last, since a JAX rank that outlives it aborts with a fatal message."""
        for pid, pool in reversed(list(zip(self.pids, self._pools, strict=False))):
            if pid in (pool._processes or ()):
                pool._processes[pid].kill()
            pool.shutdown()
        self._directory.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def _call(function, *args):
    try:
        return function(*args)
    except Exception:
        raise
    except BaseException as failure:  # pytest's and DCP's, which cannot be pickled
        raise AssertionError(str(failure)) from failure


def _join_torch(rank, count, directory):
    import torch

    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(1)  # this and the size are as under `torchrun`
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=count)


def _join_jax(rank, count, port):
    """Each process has two devices."""
    import jax
    from jaxlib import _jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    jax.devices()

"""All that touches Ray. Scheduling, transport and restarts are its job."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from formats.errors import StorageError, UnsupportedError
from formats.extras import require
from restore.cluster.layout import Share
from restore.cluster.shard import PinnedSave, Shard
from restore.request.options import Options

# A shard only reads, so a call can safely be made again.
_DEFAULTS = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1, "max_task_retries": -1}


class Actors:
    def __init__(
        self, origin: PinnedSave, shares: Sequence[Share], settings: Options, options: Mapping[str, Any]
    ) -> None:
        ray = require("ray", "ray", "restore.cluster")
        # Ray would start a cluster of this one machine, which helps nobody here, and report its usage.
        if not ray.is_initialized() and not os.environ.get("RAY_ADDRESS"):
            raise UnsupportedError("there is no Ray cluster. Call ray.init() first, or set RAY_ADDRESS.")
        actor = ray.remote(Shard)
        self.handles = tuple(
            actor.options(**{**_DEFAULTS, "memory": share.nbytes, **options}).remote(origin, share, settings)
            for share in shares
        )

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        return getattr(self.handles[shard], method).remote(*arguments)

    def results(self, calls: list[Any], timeout: float | None) -> list[Any]:
        import ray

        try:
            return list(ray.get(calls, timeout=timeout)) if calls else []
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(f"the shards did not answer within {timeout:.3g} s") from None
        except ray.exceptions.RayError as error:
            raise StorageError(
                f"a shard is lost, and Ray has given it up ({type(error).__name__})."
            ) from error

    def end(self) -> None:
        import ray

        for handle in self.handles if ray.is_initialized() else ():
            ray.kill(handle)

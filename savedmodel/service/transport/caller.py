"""The one way from a request, REST or gRPC, to the workers."""

from savedmodel.errors import InputError
from savedmodel.service.inference.codec import Codec
from savedmodel.service.inference.pool import WorkerPool
from savedmodel.service.inference.workers.queues import Answer
from savedmodel.service.processes.channel import MessagePart
from savedmodel.service.settings import Settings
from savedmodel.service.traffic import ByteBudget, Held
from savedmodel.service.versions.load_throttle import RightOfWay
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Load


class Caller:
    def __init__(self, settings: Settings, manager: Manager, pool: WorkerPool) -> None:
        self._timeout, self._manager, self._pool = settings.timeout, manager, pool
        self._right_of_way = RightOfWay(manager.background_jobs)
        self.answers = ByteBudget("answers that have not been read")

    async def call(
        self,
        load: Load,
        codec: Codec,
        body: MessagePart,
        held: Held,
        *,
        timeout: float | None = None,
        may_batch: bool = True,
    ) -> Answer:
        """The answer is added to `held`, a part of `answers`. A `timeout` replaces the server's own."""
        if (image := load.servable.image) is None:
            raise InputError(f"model {load.model!r} is a checkpoint, with no signatures. Read its /tensors.")
        timeout = self._timeout if timeout is None else timeout
        with self._manager.holding(load), self._right_of_way.call():
            answer = await self._pool.call(image, codec, body, timeout, may_batch=may_batch)
        held.add(answer.nbytes)
        return answer

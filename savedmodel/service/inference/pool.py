"""The worker processes, and which of them does what. This runs on the front's event loop.

A worker does one job at a time, so that the job's memory can be bounded and a late one can be killed. Any
worker can run any version, once it has attached it: mapped its weights, and compiled its graph.

The front keeps what a version's calls have written. Calls that write take turns, and a write counts only
once the front has it. So a worker holds nothing that would be lost with it.
"""

import asyncio
import functools
import itertools
import math
import pickle
import time
import types
from collections.abc import Mapping
from typing import TypeAlias

from formats.cgroups import usable_cores
from formats.errors import CheckpointError
from restore.errors import reraisable
from restore.interface import off_loop
from savedmodel.protocol.errors import ServiceError
from savedmodel.service.inference.codec import Codec
from savedmodel.service.inference.image import ModelImage, SharedTensor
from savedmodel.service.inference.workers import messages
from savedmodel.service.inference.workers.handle import Loss, Worker
from savedmodel.service.inference.workers.launcher import Launcher
from savedmodel.service.inference.workers.queues import Answer, Call, FairShare, HostedVersion
from savedmodel.service.logs import log
from savedmodel.service.metrics import Metrics
from savedmodel.service.processes.channel import MessagePart, size_of
from savedmodel.service.settings import Settings

MissingOps: TypeAlias = Mapping[str, tuple[str, ...]]

DEFAULT_CALL_MEMORY = 2 << 30
_MOST_DEFAULT_WORKERS = 16
_MOST_SPARE_WORKERS = 8  # for models that find all the others busy with other models
_SPARE_IDLE_SECONDS = 30.0
_MOST_BATCHED_BODY_BYTES = 1 << 20  # a longer one takes so long to parse that it would hold up its batch
_GRACE_SECONDS = 0.5  # a call that ends by itself in this time saves the cost of a new worker
_ATTACH_SECONDS = 600.0
_ATTACH_ATTEMPTS = 3


class WorkerDiedError(CheckpointError):
    """A worker process ended in the middle of a job."""


class WorkerPool:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        """No process starts before the first `add`."""
        cores = usable_cores()
        self._settings, self._metrics = settings, metrics
        self._size = settings.call_workers or min(max(2, cores), _MOST_DEFAULT_WORKERS)
        self._most_workers = self._size + _MOST_SPARE_WORKERS
        self._launcher = Launcher(blas_threads=max(1, cores // self._size))
        self._share = FairShare(self._size, settings.max_requests)
        self._workers: list[Worker] = []  # the one that has been idle for longest comes first
        self._versions: dict[ModelImage, HostedVersion] = {}
        self._keys = itertools.count()
        self._adding: dict[HostedVersion, asyncio.Future[MissingOps]] = {}
        self._removing: dict[HostedVersion, asyncio.Event] = {}
        self._detaching: set[Worker] = set()
        self._batch_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def add(self, image: ModelImage) -> MissingOps:
        """Attach a version to a first worker. Returns the ops that each signature lacks."""
        blueprint = await off_loop(functools.partial(_blueprint, image, self._settings), may_block=True)
        if self._is_closed:
            raise ServiceError("the server is shutting down.")
        self._versions[image] = version = HostedVersion(next(self._keys), image, blueprint)
        self._adding[version] = added = asyncio.Future[MissingOps]()
        self._fill()
        self._dispatch()
        return await added

    def share_state(self, image: ModelImage, live: ModelImage) -> None:
        """Give a version that has had no call yet the state of another load of the same model."""
        self._versions[image].state = self._versions[live].state

    async def remove(self, image: ModelImage) -> None:
        """Return once no worker maps the version. No call may be waiting for it."""
        if version := self._versions.pop(image, None):
            self._removing[version] = removed = asyncio.Event()
            self._dispatch()
            await removed.wait()

    async def call(
        self, image: ModelImage, codec: Codec, body: MessagePart, timeout: float, *, may_batch: bool = True
    ) -> Answer:
        """Cancelling this stops the call, as its deadline does."""
        may_batch = may_batch and image.batching is not None and size_of(body) <= _MOST_BATCHED_BODY_BYTES
        return await self._run(image, _new_call(codec, body, timeout, may_batch))

    async def warm_up(
        self, image: ModelImage, codec: Codec, body: bytes, timeout: float | None = None
    ) -> None:
        """Run a call and discard its writes."""
        call = _new_call(codec, [body], self._settings.timeout if timeout is None else timeout, False)
        call.may_write = call.is_warm_up = True
        await self._run(image, call)

    def close(self) -> None:
        self._is_closed = True
        for worker in list(self._workers):
            worker.kill("unneeded")
        self._launcher.close()

    async def _run(self, image: ModelImage, call: Call) -> Answer:
        version = self._versions[image]
        self._share.admit(version, call)
        timer = asyncio.get_running_loop().call_at(call.deadline, self._expire, call)
        try:
            if not version.joins_waiting_batch(call):
                self._dispatch()
            return await call.answer
        finally:
            timer.cancel()
            self._share.leave(version, call)
            if call.answer.cancelled():
                self._stop(call)

    def _expire(self, call: Call) -> None:
        timeout = call.deadline - call.arrived
        call.fail(TimeoutError(f"the call ran past its deadline of {timeout:g} s, and was stopped."))
        self._stop(call)

    def _stop(self, call: Call) -> None:
        for worker in self._workers:
            if call in worker.calls and all(each.answer.done() for each in worker.calls):
                worker.limit_job(_GRACE_SECONDS, "late")

    def _dispatch(self) -> None:
        """Give out every job that can start now."""
        if self._removing:
            self._detach_removed()
        if self._is_closed:
            return
        for version in list(self._adding)[: self._size]:  # more at once would only start spares
            if not version.attaching:
                self._attach(version)
        now = time.monotonic()
        while any(self._start_job(version, now) for version in self._share.candidates(now)):
            pass
        due = self._share.next_batch_due(now)
        if due < (self._batch_timer.when() if self._batch_timer else math.inf):
            if self._batch_timer:
                self._batch_timer.cancel()
            self._batch_timer = asyncio.get_running_loop().call_at(due, self._on_batch_due)

    def _on_batch_due(self) -> None:
        self._batch_timer = None
        self._dispatch()

    def _start_job(self, version: HostedVersion, now: float) -> bool:
        """Calls stay in the queue while a worker attaches, so that whichever is ready first takes them."""
        for worker in reversed(self._workers):
            if worker.is_idle and version in worker.attached:
                self._send_calls(worker, version, version.take_job(now), now)
                return True
        return version.count_jobs(now) > version.attaching and self._attach(version)

    def _send_calls(self, worker: Worker, version: HostedVersion, calls: list[Call], now: float) -> None:
        first, deadline = calls[0], max(call.deadline for call in calls)
        state = version.state.since(worker.attached[version])
        request = messages.Run(
            version.key,
            [call.codec for call in calls],
            None if deadline == math.inf else deadline,
            list(state),
            first.may_write,
            first.is_warm_up,
        )
        worker.attached[version], worker.calls = version.state.writes, calls
        version.state.is_being_written |= first.may_write
        self._share.occupy(version)
        on_reply = functools.partial(self._on_ran, worker, version, calls)
        worker.ask(request, on_reply, [*(call.body for call in calls), *state.values()])
        if len(calls) > 1 and deadline < math.inf:
            # One of them may never end. This leaves the others half of their time to run without it.
            worker.limit_job(max(_GRACE_SECONDS, (deadline - now) / 2), "slow-batch")
        elif all(call.answer.done() for call in calls):  # cancelled in this very turn of the loop
            worker.limit_job(_GRACE_SECONDS, "late")

    def _on_ran(
        self,
        worker: Worker,
        version: HostedVersion,
        calls: list[Call],
        reply: messages.Ran | Loss,
        parts: list[MessagePart],
    ) -> None:
        self._share.vacate(version)
        if calls[0].may_write:
            version.state.is_being_written = False
        if isinstance(reply, Loss):
            self._resend_or_fail(version, calls, reply)
            return
        if reply.written and calls[0].answer.done():
            worker.kill("late")  # the caller was told that the call was stopped, so its writes must go
            return
        if reply.written:
            version.state.record(dict(zip(reply.written, parts[len(calls) :], strict=True)))
            worker.attached[version] = version.state.writes
        for rows in reply.batch_rows:
            self._metrics.series(self._metrics.batch_rows, version.image.model).observe(rows)
        for call, outcome, part in zip(calls, reply.outcomes, parts, strict=False):
            if call.answer.done():
                continue
            if outcome is None:
                call.answer.set_result(Answer(part, size_of(part), reply.seconds))
            elif isinstance(outcome, messages.Deferral):
                call.may_batch, call.may_write = False, outcome is messages.Deferral.WRITES
                self._share.put_back(version, call)
            elif isinstance(outcome, TimeoutError):
                self._expire(call)
            else:
                call.fail(outcome)

    def _resend_or_fail(self, version: HostedVersion, calls: list[Call], loss: Loss) -> None:
        """Only a call that its worker was running by itself can be blamed for the loss."""
        for call in calls:
            call.lost_workers += 1
            # Every worker may have died at once, unnoticed. Any further loss is this call's doing.
            is_blameless = len(calls) > 1 or (loss.was_unread and call.lost_workers <= self._most_workers)
            if is_blameless and not call.answer.done() and not self._is_closed:
                call.may_batch = False
                self._share.put_back(version, call)
            else:
                call.fail(WorkerDiedError("the worker that ran the call died, perhaps for lack of memory."))

    def _attach(self, version: HostedVersion) -> bool:
        """Start attaching it to the worker that is least in demand. False if none is to be had."""
        worker = next((each for each in self._workers if each.is_idle), None)
        # One that is detaching will be free sooner than a spare could start.
        if worker is None and (self._detaching or len(self._workers) >= self._most_workers):
            return False
        try:
            worker = worker or self._launch()
        except OSError as error:
            self._give_up(version, ServiceError(f"the server cannot start a worker: {error.strerror}."))
            return False
        version.attaching += 1
        self._share.occupy(version)
        on_reply = functools.partial(self._on_attached, worker, version)
        worker.ask(messages.Attach(version.key), on_reply, version.blueprint, version.image.descriptors)
        worker.limit_job(_ATTACH_SECONDS, "slow-attach")
        return True

    def _on_attached(
        self, worker: Worker, version: HostedVersion, reply: messages.Attached | Loss, _: list[MessagePart]
    ) -> None:
        version.attaching -= 1
        self._share.vacate(version)
        if isinstance(reply, Loss):
            version.failed_attachments += 1
            attempts = self._most_workers if reply.was_unread else _ATTACH_ATTEMPTS
            if reply.reason != "died" or version.failed_attachments >= attempts:
                problem = "died" if reply.reason == "died" else "had to be stopped"
                self._give_up(version, WorkerDiedError(f"a worker {problem} while it compiled the model."))
        elif reply.error:
            self._give_up(version, reply.error)
        else:
            worker.attached[version], version.failed_attachments = 0, 0
            if (added := self._adding.pop(version, None)) and not added.done():
                added.set_result(reply.missing_ops)

    def _give_up(self, version: HostedVersion, error: CheckpointError) -> None:
        """Fail whoever has waited longest for the version, so that attempts to attach it come to an end."""
        if (added := self._adding.pop(version, None)) and not added.done():
            added.set_exception(error)
        if lane := next(filter(None, version.lanes), None):
            lane.popleft().fail(reraisable(error))

    def _detach_removed(self) -> None:
        for worker in self._workers:
            if worker.is_idle and (versions := worker.attached.keys() & self._removing.keys()):
                on_reply = functools.partial(self._on_detached, worker, versions)
                self._detaching.add(worker)
                worker.ask(messages.Detach([each.key for each in versions]), on_reply)
        for version in list(self._removing):
            if not version.attaching and not any(version in each.attached for each in self._workers):
                self._removing.pop(version).set()

    def _on_detached(self, worker: Worker, versions: set[HostedVersion], *_: object) -> None:
        self._detaching.remove(worker)
        for version in versions:
            del worker.attached[version]

    def _launch(self) -> Worker:
        self._workers.insert(0, Worker(self._launcher.launch(), self._on_job_end))
        return self._workers[0]

    def _fill(self) -> None:
        try:
            while len(self._workers) < self._size:
                self._launch()
        except OSError as error:
            log.error("cannot start a call worker: %s", error.strerror)

    def _on_job_end(self, worker: Worker, loss: Loss | None) -> None:
        self._workers.remove(worker)
        if loss is None:
            self._workers.append(worker)
            if len(self._workers) > self._size:
                worker.set_timer(_SPARE_IDLE_SECONDS, functools.partial(self._end_if_spare, worker))
        elif worker.pid and loss.reason != "unneeded":  # one that never started is replaced only on demand
            what = "died" if loss.reason == "died" else "was killed, since its job did not end in time"
            log.warning("call worker %d %s", worker.pid, what, extra={"event": "worker-lost"})
            self._metrics.worker_restarts.labels(loss.reason).inc()
            self._fill()
        self._dispatch()

    def _end_if_spare(self, worker: Worker) -> None:
        if len(self._workers) > self._size:
            worker.kill("unneeded")


def _new_call(codec: Codec, body: MessagePart, timeout: float, may_batch: bool) -> Call:
    now = time.monotonic()
    return Call(codec, body, now, now + timeout, asyncio.get_running_loop().create_future(), may_batch)


def _blueprint(image: ModelImage, settings: Settings) -> list[MessagePart]:
    """Its pickle, and then that pickle's buffers. A large file or constant is in them with no copy."""
    parsed = image.parsed
    placed = [each for each in image.tensors.values() if isinstance(each, SharedTensor)]
    weights = sum(math.prod(each.shape) * each.dtype.itemsize for each in placed)
    blueprint = messages.Blueprint(
        parsed.path,
        parsed.files,
        parsed.tags,
        image.tensors,
        image.batching,
        # A call copies a variable that it widens or writes.
        settings.call_memory or max(DEFAULT_CALL_MEMORY, 2 * weights),
        settings.check_method_names,
    )
    chunks: list[bytes] = []
    buffers: list[pickle.PickleBuffer] = []
    file = types.SimpleNamespace(write=lambda data: chunks.append(bytes(data)))
    pickle.dump(blueprint, file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
    return [chunks, *([buffer.raw()] for buffer in buffers)]

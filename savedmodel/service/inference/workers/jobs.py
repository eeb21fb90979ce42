"""A version inside a worker, and the running of one job: a call, or several that may make a batch."""

import contextlib
import gc
import mmap
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from formats.errors import CheckpointError, LimitError, size_text
from restore.errors import reraisable
from savedmodel.graph.resources import Resource
from savedmodel.loading.binding import bind_arrays
from savedmodel.loading.parse import parse
from savedmodel.service.inference import batching
from savedmodel.service.inference.codec import Decoded
from savedmodel.service.inference.image import SharedTensor
from savedmodel.service.inference.signatures import Outputs, Signatures
from savedmodel.service.inference.workers import memory, state
from savedmodel.service.inference.workers.messages import Blueprint, Deferral, Ran, Run
from savedmodel.service.logs import log
from savedmodel.service.processes.channel import MessagePart
from savedmodel.service.settings import Batching

_MOST_MESSAGE_CHARACTERS = 4000


class AttachedVersion:
    def __init__(self, blueprint: Blueprint, descriptors: Sequence[int]) -> None:
        regions = [mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) for descriptor in descriptors]
        arrays = {
            name: np.ndarray(each.shape, each.dtype, regions[each.region], each.offset)
            if isinstance(each, SharedTensor)
            else each
            for name, each in blueprint.tensors.items()
        }
        parsed = parse(blueprint.files, path=blueprint.path, tags=blueprint.tags)
        functions = bind_arrays(parsed, arrays).signatures
        self.signatures = Signatures(functions, check_method_names=blueprint.check_method_names)
        self._definitions = [function.definition for function in functions.values()][:1]  # all share a state
        self._batching, self._call_memory = blueprint.batching, blueprint.call_memory
        self._regions = weakref.WeakSet(regions)

    def run(self, request: Run, parts: list[bytes]) -> tuple[Ran, list[MessagePart]]:
        started, count = time.perf_counter(), len(request.codecs)
        if request.state:
            state.install(self._definitions[0], dict(zip(request.state, parts[count:], strict=True)))
        job = _Job(request, self._call_memory)
        with memory.bounded(self._call_memory):
            job.run(self.signatures, parts[:count], self._batching)
        written = state.export(self._definitions[0], job.written) if job.written else {}
        reply = Ran(job.outcomes, list(written), job.batch_rows, time.perf_counter() - started)
        return reply, [*job.answers, *([value] for value in written.values())]

    def close(self) -> None:
        self.signatures, self._definitions = Signatures({}), []
        if self._regions:
            gc.collect()  # a cycle keeps an array, and so its region


class _Job:
    """Its calls are known by their positions. Whatever goes wrong with one leaves the others alone."""

    def __init__(self, request: Run, call_memory: int) -> None:
        self._request, self._call_memory = request, call_memory
        self.outcomes: list[Exception | Deferral | None] = [None] * len(request.codecs)
        self.answers: list[MessagePart] = [()] * len(request.codecs)
        self.written: set[Resource] = set()
        self.batch_rows: list[int] = []

    def run(self, signatures: Signatures, bodies: Sequence[bytes], limits: Batching | None) -> None:
        calls: dict[int, Decoded] = {}
        for position, (codec, body) in enumerate(zip(self._request.codecs, bodies, strict=True)):
            with self._failing_alone(position):
                calls[position] = codec(body, signatures)
        rows = {}
        for position, call in calls.items():
            if not self._request.may_write and any(each.signature.writes for each in call.invocations):
                self.outcomes[position] = Deferral.WRITES
            elif limits and len(call.invocations) == 1 and (count := batching.rows_of(call.invocations[0])):
                rows[position] = count
            elif len(calls) > 1:  # another worker can run it, and so it keeps no batch waiting
                self.outcomes[position] = Deferral.CANNOT_BE_BATCHED
            else:
                self._answer(position, call)
        if limits:
            invocations = {position: calls[position].invocations[0] for position in rows}
            for batch in batching.batches(invocations, rows, limits):
                self._answer_batch({at: calls[at] for at in batch}, [rows[at] for at in batch], limits)

    def _answer_batch(self, calls: dict[int, Decoded], rows: list[int], limits: Batching) -> None:
        """If the batch fails, each call runs by itself, which shows whose fault that was."""
        results = None
        if len(calls) > 1 or limits.allowed_sizes:
            with contextlib.suppress(CheckpointError, MemoryError, TimeoutError):
                invocations = [call.invocations[0] for call in calls.values()]
                results = batching.run_joined(invocations, rows, limits, self._request.deadline)
        self.batch_rows += [sum(rows)] if results else rows
        for place, (position, call) in enumerate(calls.items()):
            self._answer(position, call, [results[place]] if results else None)

    def _answer(self, position: int, call: Decoded, outputs: list[Outputs] | None = None) -> None:
        deadline, discard_writes = self._request.deadline, self._request.discard_writes
        with self._failing_alone(position):
            if outputs is None:
                outputs = []
                for invocation in call.invocations:
                    outputs.append(invocation.run(deadline, discard_writes=discard_writes))
                    self.written.update(() if discard_writes else invocation.signature.writes)
            self.answers[position] = list(call.encode(outputs))

    @contextlib.contextmanager
    def _failing_alone(self, position: int) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self.outcomes[position] = TimeoutError()
        except Exception as error:
            if isinstance(error, MemoryError) or isinstance(error.__context__, MemoryError):
                self.outcomes[position] = LimitError(
                    f"the call needs more memory than its bound of {size_text(self._call_memory)}. "
                    "Ask for less at once, or raise --call-memory."
                )
            else:
                self.outcomes[position] = portable(error)


def portable(error: Exception) -> CheckpointError:
    """An error for the front: it can be pickled, is short, and holds no frames and so no arrays."""
    if isinstance(error, CheckpointError):
        copy = reraisable(error)
        if len(copy.message) > _MOST_MESSAGE_CHARACTERS:
            copy.message = copy.message[:_MOST_MESSAGE_CHARACTERS] + " ..."
            copy.args = (copy.message,)
        copy.__cause__ = None
        return copy
    log.error("a call worker met an unexpected error", exc_info=error)
    return CheckpointError(f"the server met an unexpected {type(error).__name__}. Its log has the details.")

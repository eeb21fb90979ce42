"""An exported function or a signature, whether it was traced from Python or loaded from a file."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from formats.dtypes import Array
from formats.errors import CheckpointError, UnsupportedError
from formats.protos.schema import Message
from restore.errors import reraisable
from restore.interface import Cell, Interest, off_loop, when_all
from savedmodel.core.calling import Parameters, Specialization, choose_trace, pack_results
from savedmodel.core.state import Access
from savedmodel.core.tracer import TRACER, is_tracing
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError, UnsupportedOpError
from savedmodel.graph.executor import Executable, Frame
from savedmodel.graph.program import Program
from savedmodel.graph.resources import Resource
from savedmodel.values import nest
from savedmodel.values.caching import cached
from savedmodel.values.nest import IndexPath
from savedmodel.values.object_graph import ObjectGraph
from savedmodel.values.specs import TensorSpec
from savedmodel.values.tree import Owner, Place, first_changed

PREDICT_METHOD = "tensorflow/serving/predict"
METHODS_ATTRIBUTE = "_exported_methods"


@dataclass(frozen=True, eq=False)
class Definition:
    """A function's traces, with the variables, tables and assets that their handles and paths stand for."""

    traces: tuple[Specialization, ...]
    parameters: Parameters
    variables: Mapping[Resource, Variable]
    tables: Mapping[Resource, Cell] = field(default_factory=dict)
    assets: Mapping[bytes, bytes] = field(default_factory=dict)
    problem: CheckpointError | None = None
    bound_items: Sequence[Place] = ()
    """The items of lists and dicts through which a trace found its variables."""

    @classmethod
    def of_function_def(
        cls,
        functions: Iterable[Message],
        name: str,
        args: Sequence[Any],
        results: Any,
        captures: Mapping[Variable, str],
        parameters: Parameters,
    ) -> Self:
        """For a tracer. `functions` holds the FunctionDef called `name`, and all those that it calls.

        That one takes the leaves of `args`, then a resource for each named capture, and gives the leaves of
        `results`. Both are nested TensorSpecs, with leaves in the order of `nest.flatten`.
        """
        resources = {
            each.cell: Resource("anonymous", str(at), captures[each]) for at, each in enumerate(captures)
        }
        program = Program.of_function(functions, name, [resources[each.cell] for each in captures])
        args, results = nest.map_with_paths(lambda _, spec: spec, (tuple(args), results))
        variables = {resources[each.cell]: each for each in captures}
        return cls((Specialization(program, tuple(args), results=results),), parameters, variables)

    @cached
    def cells(self) -> Mapping[Resource, Cell]:
        return {**{at: each.cell for at, each in self.variables.items()}, **self.tables}

    @cached
    def access(self) -> Mapping[Specialization, Access]:
        return {trace: Access(trace.program.effects, self.variables, self.cells) for trace in self.traces}


class CallOptions(NamedTuple):
    deadline: float | None = None
    discard_writes: bool = False
    check_shapes: bool = True


class Function:
    """Call it with arrays, nested as `inputs` says. Any number of threads may call at once.

    A call reads one snapshot of its variables, and publishes all its writes in one step, or none.
    """

    def __init__(
        self,
        name: str,
        definition: Definition | Callable[[], Definition],
        *,
        python_function: Callable[..., Any] | None = None,
        method_name: str = "",
    ) -> None:
        """A `definition` that is a function is called on first use."""
        self.name = name
        self.python_function = python_function
        self.method_name = method_name
        """A signature's, such as `tensorflow/serving/classify`."""
        self._define = definition
        self._defining: dict[int, threading.RLock] = {}
        self._place: tuple[ObjectGraph, int] | None = None
        self._options = CallOptions()

    @cached
    def definition(self) -> Definition:
        # A lock for each process, since a fork may copy this one held.
        with self._defining.setdefault(os.getpid(), threading.RLock()):
            if not isinstance(self._define, Definition):
                self._define = self._define()
            return self._define

    @property
    def traces(self) -> tuple[Specialization, ...]:
        """Each has its own `inputs` and `outputs`. A call's arguments choose among them."""
        return self.definition.traces

    @property
    def parameters(self) -> Parameters:
        return self.definition.parameters

    @property
    def inputs(self) -> Mapping[IndexPath, TensorSpec]:
        """Of the first trace. A path starts with its argument's position, or with its keyword."""
        return self.traces[0].inputs if self.traces else {}

    @property
    def outputs(self) -> Mapping[IndexPath, TensorSpec]:
        return self.traces[0].outputs if self.traces else {}

    @property
    def reads(self) -> KeysView[Variable]:
        """The set of variables that a call may read, in order of use."""
        return dict.fromkeys(
            v for each in self.definition.access.values() for v in each.reads.values()
        ).keys()

    @property
    def writes(self) -> KeysView[Variable]:
        return dict.fromkeys(
            v for each in self.definition.access.values() for v in each.writes.values()
        ).keys()

    @property
    def exported_names(self) -> tuple[str, ...]:
        return (self.name,) if self._place is None else self._place[0].exported_names(self._place[1])

    @property
    def missing_ops(self) -> tuple[str, ...]:
        """What this release would need in order to run it. Asking compiles it."""
        if self.definition.problem:
            return (self.definition.problem.message.rstrip("."),)
        return tuple(sorted({op for trace in self.traces for op in trace.missing_ops}))

    @property
    def derived_bytes(self) -> int:
        """What calls keep for each version of the variables, such as a batch normalization's scales."""
        return sum(trace.program.derived_bytes for trace in self.traces)

    def with_options(
        self,
        *,
        deadline: float | None = None,
        discard_writes: bool | None = None,
        check_shapes: bool | None = None,
    ) -> Self:
        """The same function, with options for its calls. One that is left out stays as it is.

        Past `deadline`, a `time.monotonic()` value, a call stops before its next op, changes nothing and
        raises TimeoutError. With `discard_writes`, as for a warm-up, a call publishes nothing.
        Without `check_shapes`, only the ops can refuse a shape, as in TensorFlow Serving.
        """
        _ = self.definition  # so that the copy does not trace again
        given = {"deadline": deadline, "discard_writes": discard_writes, "check_shapes": check_shapes}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return self._having(self._options._replace(**changes))

    def _having(self, options: CallOptions) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _options=options)
        return other

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self._call_in_trace(args, kwargs)
        trace, inputs = self._choose(args, kwargs)
        return self._run(trace, inputs, Frame(self.definition.assets, self._options.deadline))

    def _call_in_trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return TRACER.get().call(self, args, kwargs)

    async def call_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Await the variables, then run on a thread. Cancelling stops the call before its next op."""
        if "definition" not in vars(self):
            await off_loop(lambda: self.definition)
        chosen = await self._await_variables(args, kwargs)
        frame = Frame(self.definition.assets, self._options.deadline)
        try:
            return await off_loop(lambda: self._run(*(chosen or self._choose(args, kwargs)), frame))
        finally:
            frame.stop()

    async def _await_variables(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Specialization, list[Array]] | None:
        """So that a waiting call holds no thread. Returns the chosen trace, if it had to choose."""
        import asyncio

        access = self.definition.access
        if not any(each.pending() for each in access.values()):
            return None
        trace, inputs = await off_loop(lambda: self._choose(args, kwargs))
        async with asyncio.timeout(Frame({}, self._options.deadline).time_left()):
            await when_all(access[trace].pending(), Interest.FIRST)
        return trace, inputs

    def _check_bound_items(self) -> None:
        """A module refuses a change to its attributes at once, but cannot see one to a list or a dict."""
        if changed := first_changed(self.definition.bound_items):
            raise DeclarationError(
                f"function {self.name!r} was traced with the variables of item {changed.label!r} of a "
                f"{type(changed.holder).__name__}, which has since been replaced, moved or removed. Put it "
                "back and change them with `assign` or `restore`, or make a new module."
            )

    def _choose(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Specialization, list[Array]]:
        self._check_bound_items()
        definition = self.definition
        if definition.problem:
            raise reraisable(definition.problem)
        if len(definition.traces) == 1 and definition.traces[0].missing_ops:  # whatever the arguments are
            raise self._unsupported(self.missing_ops)
        trace, inputs = choose_trace(
            self.name,
            definition.traces,
            definition.parameters,
            args,
            kwargs,
            check_shapes=self._options.check_shapes,
        )
        if trace.missing_ops:
            raise self._unsupported(trace.missing_ops)
        return trace, inputs

    def _unsupported(self, ops: Sequence[str]) -> UnsupportedOpError:
        problem = f"function {self.name!r} needs ops that cannot run here: {', '.join(ops)}."
        return UnsupportedOpError(problem, ops=ops)

    def _run(self, trace: Specialization, inputs: Sequence[Array], frame: Frame) -> Any:
        executable, access = trace.program.compiled, self.definition.access[trace]
        assert isinstance(executable, Executable)
        publishes = not self._options.discard_writes
        # NumPy keeps its error state in the context, so in a copy not even Ctrl-C can leave it changed.
        outputs = copy_context().run(
            access.run, frame, lambda: _run_quietly(executable, frame, inputs), publishes=publishes
        )
        return pack_results(trace.results, iter(outputs))

    def _reshaped(
        self, name: str, reshape: Callable[[Specialization, Parameters], tuple[Specialization, Parameters]]
    ) -> "Function":
        """A function that runs the first trace's program under another calling convention."""

        def define() -> Definition:
            if self.definition.problem:
                return self.definition
            trace, parameters = reshape(self.traces[0], self.parameters)
            return dataclasses.replace(self.definition, traces=(trace,), parameters=parameters)

        return Function(name, define, method_name=PREDICT_METHOD)

    def __reduce__(self) -> tuple[Any, ...]:
        raise UnsupportedError(
            f"function {self.name!r} cannot be copied or pickled. Take it from its module where it is needed."
        )

    def __repr__(self) -> str:
        return f"<Function {self.name!r}>"


def _run_quietly(executable: Executable, frame: Frame, inputs: Sequence[Array]) -> Sequence[Any]:
    with np.errstate(all="ignore"):
        return executable.run(frame, inputs)


class ExportedMethod:
    """A class attribute that gives each instance a `Function` of its own. `export` makes these.

    `names` are its exported names in its module. By default there is one, the attribute's.
    """

    def __init__(self, make: Callable[[Any], Function], names: Sequence[str] = ()) -> None:
        self._make = make
        self.names = tuple(names)

    def __set_name__(self, owner: type, name: str) -> None:
        self._home = owner, name
        self.names = self.names or (name,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not isinstance(instance, Owner):
            raise DeclarationError(
                f"{type(instance).__name__} has an exported method, so it must derive from savedmodel.Module."
            )
        # By method and not by name, so that an override and the method that it calls stay apart.
        made = vars(instance).setdefault(METHODS_ATTRIBUTE, {})
        return made.get(self) or made.setdefault(self, self._make(instance))

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For `Base.method(self, ...)`."""
        return self.__get__(instance)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._home

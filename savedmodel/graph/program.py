"""A body that is ready to be called. It holds no variable, so any number of modules may share it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from formats.errors import CheckpointError, CorruptCheckpointError, LimitError
from formats.protos.schema import Message
from savedmodel.graph.body import Body, Library
from savedmodel.graph.compiling.compiler import Compiler
from savedmodel.graph.compiling.derived import Memo
from savedmodel.graph.effects import NO_HANDLES, Analysis
from savedmodel.graph.executor import KERNEL_ERRORS, Executable
from savedmodel.graph.resources import Resource
from savedmodel.values.caching import cached


class Program:
    """The body's last inputs are handles to `captures`. It is checked at once, and compiled on first use."""

    def __init__(self, analysis: Analysis, body: Body, captures: Sequence[Resource] = ()) -> None:
        self.library, self.body, self.captures = analysis.library, body, tuple(captures)
        self.argument_count = len(body.inputs) - len(captures)
        handles = [NO_HANDLES] * self.argument_count + [frozenset([each]) for each in captures]
        with damage_reported():
            self.effects = analysis.effects(body, handles)
        self._memos: list[Memo] = []

    @classmethod
    def of_function(
        cls, functions: Iterable[Message], name: str, captures: Sequence[Resource] = ()
    ) -> "Program":
        """The FunctionDef called `name`, given with all those that it calls."""
        library = Library(functions)
        return cls(Analysis(library), library.body(name), captures)

    @cached
    def compiled(self) -> Executable | tuple[str, ...]:
        """The executable, or else all the ops that it lacks."""
        if self.effects.missing:
            return tuple(sorted(self.effects.missing))
        compiler = Compiler(self.library)
        with damage_reported():
            executable = compiler.compile(self.body, self.captures)
        self._memos += compiler.memos
        return tuple(sorted(compiler.refused)) or executable

    @property
    def derived_bytes(self) -> int:
        """The size of the values that calls have derived from variables, and keep until those change."""
        return sum(memo.nbytes for memo in self._memos)


@contextlib.contextmanager
def damage_reported() -> Iterator[None]:
    """For code that walks a graph, any of whose fields may hold a value of the wrong kind."""
    try:
        yield
    except CheckpointError:
        raise
    except RecursionError:
        raise LimitError(
            "the graph's calls, branches and loops nest deeper than Python's stack allows."
        ) from None
    except KERNEL_ERRORS as error:
        raise CorruptCheckpointError(f"the graph is damaged: {error!r}") from error

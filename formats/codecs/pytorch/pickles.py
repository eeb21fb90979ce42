"""Reads a pickle as data. No name in it is imported or called: a call is recorded, not made.

This builds on the standard library's Python unpickler. The C one sizes its memo by the largest index that a
file names, and hashes keys, which a few bytes can make endless or deep enough to crash the process.
"""

import io
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from formats.errors import LimitError, size_text
from formats.layout.decoding import corrupt
from formats.limits import MAX_PICKLE_BYTES, MAX_PICKLE_OPCODES
from formats.storage import File, read_bytes

_FIRST_READ_BYTES = 64 << 10
_MOST_FIELDS = 64
_MALFORMED = (pickle.UnpicklingError, EOFError, LookupError, ValueError, TypeError, AttributeError)


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by name."""

    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Object:
    """What a call would have made, and what was then put into it. A dict or a set has no `maker`."""

    maker: Any = None
    arguments: Any = ()
    state: Any = None
    entries: list[tuple[Any, Any]] | tuple[()] = ()  # most objects never need the lists
    elements: list[Any] | tuple[()] = ()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries = self.entries or []
        self.entries.append((key, value))

    def append(self, element: Any) -> None:
        self.elements = self.elements or []
        self.elements.append(element)

    add = append

    def fields(self) -> dict[str, Any]:
        """The attributes of an instance that is known to have few."""
        entries = self.state.entries[:_MOST_FIELDS] if isinstance(self.state, Object) else []
        return {key: value for key, value in entries if isinstance(key, str)}


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Persistent:
    """A reference to data outside the pickle."""

    key: Any


_ORDERED_DICT = Global("collections", "OrderedDict")


class _Unpickler(pickle._Unpickler):
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        super().__init__(stream, errors="surrogateescape", encoding="utf-8")
        self._resolve = resolve
        # The state that the standard handlers work on.
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append, self.read, self.readline = self.stack.append, stream.read, stream.readline

    def load(self) -> Any:
        """Bounding the opcodes bounds the stack and the memo, since each adds at most one item to them."""
        read = self.read
        for _ in range(MAX_PICKLE_OPCODES):
            if (opcode := read(1)) == pickle.STOP:
                return self.stack.pop()
            _HANDLERS[opcode[0]](self)
        raise LimitError(f"its pickle has more than {MAX_PICKLE_OPCODES:,} opcodes, which is the limit.")

    def find_class(self, module: str, name: str) -> Global:
        return Global(module, name)

    def persistent_load(self, key: Any) -> Any:
        return self._resolve(key)

    def _instantiate(self, maker: Any, arguments: list[Any]) -> None:
        self.stack.append(Object(maker, tuple(arguments)))

    def record_call(self) -> None:
        arguments = self.stack.pop()
        made = self.stack[-1] = Object(self.stack[-1], arguments)
        match arguments:
            case (list() as pairs,) if made.maker == _ORDERED_DICT:  # as Python 2 wrote one
                made.arguments, made.entries = (), [(key, value) for key, value in pairs]
                pairs.clear()  # so that a shared list cannot be copied over and over

    def record_call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self.record_call()
        self.stack[-1].state = keywords

    def record_state(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Object):
            raise pickle.UnpicklingError("state is given to something that is no object")
        self.stack[-1].state = state

    def record_empty(self) -> None:
        self.stack.append(Object())

    def record_dict(self) -> None:
        items = self.pop_mark()
        self.stack.append(Object(entries=list(zip(items[::2], items[1::2], strict=True))))

    def record_frozenset(self) -> None:
        elements = self.pop_mark()
        self.stack.append(Object(elements=elements))

    def read_bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def skip_frame_header(self) -> None:
        self.read(8)  # frames only help with buffering, and all of the pickle is in memory

    def get_extension(self, code: int) -> None:
        self.stack.append(Global("copyreg", f"extension {code}"))


# These replace every handler that would call, hash, or allocate a length that it has not checked.
_HANDLERS: dict[int, Any] = pickle._Unpickler.dispatch | {
    pickle.REDUCE[0]: _Unpickler.record_call,
    pickle.NEWOBJ[0]: _Unpickler.record_call,
    pickle.NEWOBJ_EX[0]: _Unpickler.record_call_with_keywords,
    pickle.BUILD[0]: _Unpickler.record_state,
    pickle.EMPTY_DICT[0]: _Unpickler.record_empty,
    pickle.EMPTY_SET[0]: _Unpickler.record_empty,
    pickle.DICT[0]: _Unpickler.record_dict,
    pickle.FROZENSET[0]: _Unpickler.record_frozenset,
    pickle.BYTEARRAY8[0]: _Unpickler.read_bytearray,
    pickle.FRAME[0]: _Unpickler.skip_frame_header,
}


class Unpickled(NamedTuple):
    value: Any
    size: int


def check_size(size: int) -> None:
    if size > MAX_PICKLE_BYTES:
        raise LimitError(f"its pickle is larger than {size_text(MAX_PICKLE_BYTES)}, which is the limit.")


def load(data: bytes, resolve: Callable[[Any], Any] = Persistent) -> Unpickled:
    """`resolve` gives what stands for a reference to data outside the pickle."""
    if loaded := _load_if_whole(data, resolve):
        return loaded
    raise corrupt("its pickle ends early")


def load_at(file: File, offset: int, resolve: Callable[[Any], Any] = Persistent) -> Unpickled:
    """The pickle that starts at `offset`. Only parsing tells where it ends."""
    size, left = _FIRST_READ_BYTES, file.size - offset
    while size < left:
        if loaded := _load_if_whole(read_bytes(file, offset, size), resolve):
            return loaded
        check_size(size + 1)
        size = min(16 * size, MAX_PICKLE_BYTES)
    return load(read_bytes(file, offset, left), resolve)


def _load_if_whole(data: bytes, resolve: Callable[[Any], Any]) -> Unpickled | None:
    stream = io.BytesIO(data)
    try:
        return Unpickled(_Unpickler(stream, resolve).load(), stream.tell())
    except (*_MALFORMED, OverflowError, struct.error, DeprecationWarning) as error:
        if stream.tell() == len(data):
            return None
        raise corrupt(
            f"its pickle cannot be parsed near byte {stream.tell():,} ({type(error).__name__})"
        ) from None

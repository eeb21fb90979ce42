"""Finds a model's constants, and the resource variables that are initialized from them."""

import functools
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TypeAlias

from formats.codecs.tflite.constants import Constant, read_constant
from formats.codecs.tflite.flatbuffer import Buffer, FlatTable
from formats.errors import located
from formats.layout.decoding import corrupt
from formats.layout.index import Index, IndexBuilder, check_count
from formats.storage import File
from formats.storage.streams import FileStream

_MODEL_CODES, _MODEL_SUBGRAPHS = 1, 2
_SUBGRAPH_TENSORS, _SUBGRAPH_OPERATORS = 0, 3
_CODE_OLD, _CODE_NEW = 0, 3
_OPERATOR_CODE, _OPERATOR_INPUTS, _OPERATOR_OUTPUTS, _OPERATOR_OPTIONS = 0, 1, 2, 4
_HANDLE_CONTAINER, _HANDLE_NAME = 0, 1
_CALL_ONCE_SUBGRAPH = 0

_DEQUANTIZE, _DENSIFY, _CALL_ONCE, _VAR_HANDLE, _ASSIGN_VARIABLE = 6, 124, 129, 142, 144
_CONSTANT_KEY = re.compile(r"\d+:\d+")

ResourceName: TypeAlias = tuple[str, str]  # container and shared name


def read_index(file: File, resources: ExitStack) -> Index:
    builder = IndexBuilder("tflite", file.path)
    with located(file.path):
        model = Buffer(FileStream(file)).root()
        check_count(
            sum(each.vector(_SUBGRAPH_TENSORS)[1] for each in model.items(_MODEL_SUBGRAPHS)), file.path
        )
        constants: dict[str, Constant] = {}
        for number, subgraph in enumerate(model.items(_MODEL_SUBGRAPHS)):
            sibling = functools.partial(subgraph.item, _SUBGRAPH_TENSORS)
            for position, tensor in enumerate(subgraph.items(_SUBGRAPH_TENSORS)):
                with located(file.path, key := f"{number}:{position}"):
                    if constant := read_constant(file, model, tensor, sibling):
                        constants[key] = constant
        if not model.vector(_MODEL_SUBGRAPHS)[1]:
            raise corrupt("the model has no subgraph")
        initial = {
            handle: constants[key] for handle, key in _initial_values(model).items() if key in constants
        }
    for name, (stored, piece, quantization, dequantizer) in (_by_name(initial) | constants).items():
        builder.add(name, stored, piece.shape, [piece], quantization, dequantizer)
    return builder.build()


def _initial_values(model: FlatTable) -> dict[ResourceName, str]:
    """For each variable, the key of the tensor that an initializing subgraph last assigns to it."""
    codes = [
        max(code.number(_CODE_OLD, "b"), code.number(_CODE_NEW, "i")) for code in model.items(_MODEL_CODES)
    ]
    if _CALL_ONCE not in codes:
        return {}
    initializers = dict.fromkeys(
        options.number(_CALL_ONCE_SUBGRAPH, "i")
        for subgraph in model.items(_MODEL_SUBGRAPHS)
        for code, operator in _operators(subgraph, codes)
        if code == _CALL_ONCE and (options := operator.table(_OPERATOR_OPTIONS))
    )
    return {
        handle: f"{number}:{tensor}"
        for number in initializers
        for handle, tensor in _assignments(model.item(_MODEL_SUBGRAPHS, number), codes)
    }


def _operators(subgraph: FlatTable, codes: list[int]) -> Iterator[tuple[int, FlatTable]]:
    for operator in subgraph.items(_SUBGRAPH_OPERATORS):
        number = operator.number(_OPERATOR_CODE, "I")
        if number >= len(codes):
            raise corrupt(f"an operator has code {number:,} of {len(codes):,}")
        yield codes[number], operator


def _assignments(subgraph: FlatTable, codes: list[int]) -> Iterator[tuple[ResourceName, int]]:
    handles: dict[int, ResourceName] = {}
    sources: dict[int, int] = {}
    for code, operator in _operators(subgraph, codes):
        inputs, outputs = (
            operator.array(slot, "<i4").tolist() for slot in (_OPERATOR_INPUTS, _OPERATOR_OUTPUTS)
        )
        if code == _VAR_HANDLE and outputs and (options := operator.table(_OPERATOR_OPTIONS)):
            handles[outputs[0]] = options.text(_HANDLE_CONTAINER), options.text(_HANDLE_NAME)
        elif code in (_DEQUANTIZE, _DENSIFY) and inputs and outputs:
            sources[outputs[0]] = sources.get(inputs[0], inputs[0])
        elif code == _ASSIGN_VARIABLE and len(inputs) == 2 and inputs[0] in handles:
            yield handles[inputs[0]], sources.get(inputs[1], inputs[1])


def _by_name(variables: dict[ResourceName, Constant]) -> dict[str, Constant]:
    """Names as a restore's handles have them, except that an empty container leaves the shared name alone."""
    named: dict[str, Constant] = {}
    for container, shared_name in sorted(variables, key=lambda handle: bool(handle[0])):
        name = f"{container}__{shared_name}" if container else shared_name
        while not name or name in named or _CONSTANT_KEY.fullmatch(name):
            name = f"__{name}"
        named[name] = variables[container, shared_name]
    return named

"""Applies Transformers' table of renamed and converted weights to a checkpoint's names.

The library's converter first runs on stand-ins that record what it does. If it only stacks, joins, cuts or
transposes, the result is an expression that the engine reads straight into place. Any other converter runs
again on a worker, with the verified tensors.
"""

import contextlib
import copy
import functools
import itertools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from formats import dlpack
from formats.devices.pytorch import torch_dtype
from formats.dtypes import Array, as_stored_type
from formats.errors import MismatchError
from restore.frameworks import framework_call, to_torch
from restore.interface import Catalogue, composing

Sources = tuple[list[tuple[str, composing.Expression]], list[str]]
"""Each of the model's names with its source, and the problems."""
_Inputs = list[tuple[str, str]]  # the converter's pattern that each stored name matched, and that name


class ConversionTable:
    """The table of one model. `state` is its state dict, and `outline` gives a weight on the meta device."""

    def __init__(self, model: Any, state: Mapping[str, Any], outline: Callable[[str], torch.Tensor]) -> None:
        self._model, self._state, self._outline = model, state, outline
        self._library: Any = sys.modules["transformers.core_model_loading"]
        table = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
        self._renamings = [each for each in table if isinstance(each, self._library.WeightRenaming)]
        self._converters = [each for each in table if isinstance(each, self._library.WeightConverter)]

    def sources(self, stored: Mapping[str, str], catalogue: Catalogue | None) -> Sources:
        """`stored` gives each stored name as the library would see it. With no catalogue, it only renames."""
        sources: list[tuple[str, composing.Expression]] = []
        groups, problems, prefix = defaultdict[str, _Inputs](list), [], self._model.base_model_prefix
        converters = self._converters if catalogue else []
        rename = self._library.rename_source_key
        for key in sorted(stored, key=lambda key: self._library.dot_natural_key(stored[key])):
            name, pattern = rename(stored[key], self._renamings, converters, prefix, self._state)
            if name not in self._state:  # it may have the model's own name already
                own = rename(stored[key], [], [], prefix, self._state)[0]
                name, pattern = own if own in self._state else name, None
            if pattern:
                groups[name].append((pattern, key))
            else:
                sources.append((name, key))
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for name, inputs in groups.items():
            assert catalogue
            try:
                sources += self._converted(by_pattern[inputs[0][0]], name, inputs, catalogue).items()
            except Exception as error:
                reason = " ".join(str(error).split()).removesuffix(".")
                problems.append(f"Transformers cannot convert {inputs[0][1]!r} to {name!r}: {reason}")
        return sources, problems

    def _converted(
        self, converter: Any, name: str, inputs: _Inputs, catalogue: Catalogue
    ) -> dict[str, composing.Expression]:
        keys, patterns = [key for _, key in inputs], [pattern for pattern, _ in inputs]
        model = types.SimpleNamespace(config=self._model.config, get_parameter=self._outline)
        with contextlib.suppress(AttributeError, TypeError):  # it does more than a recording can
            recorded = _convert(converter, model, name, patterns, [_Recording(x, catalogue) for x in keys])
            return {target: each.expression for target, each in recorded.items()}
        outlines = [
            torch.empty(each.shape, dtype=torch_dtype(each.type.dtype_name), device="meta")
            for each in map(catalogue.__getitem__, keys)
        ]
        shapes = _convert(converter, model, name, patterns, outlines)
        # A worker must not look at the model, which a load is changing.
        model.get_parameter = {
            each: self._outline(each) for each in shapes if each in self._state
        }.__getitem__

        def compute(target: str, arrays: Sequence[Array]) -> Array:
            with framework_call():
                tensors = list(map(to_torch, arrays))
                results = _convert(copy.deepcopy(converter), model, name, patterns, tensors)
                return dlpack.to_host(results[target].contiguous())

        return {
            target: composing.Computed(
                keys, functools.partial(compute, target), as_stored_type(each.dtype), tuple(each.shape)
            )
            for target, each in shapes.items()
        }


def _convert(
    converter: Any, model: Any, name: str, patterns: list[str], tensors: list[Any]
) -> dict[str, Any]:
    for pattern, tensor in zip(patterns, tensors, strict=True):
        converter.add_tensor(name, name, pattern, lambda tensor=tensor: tensor)
    results = converter.convert(name, model=model, config=model.config)
    return {target: each[0] if isinstance(each, list) else each for target, each in results.items()}


class _Recording:
    """Stands in for a tensor, and records the operations that an `Expression` can describe."""

    def __init__(self, expression: composing.Expression, catalogue: Catalogue) -> None:
        self.expression, self._catalogue = expression, catalogue

    @property
    def shape(self) -> torch.Size:
        return torch.Size(composing.describe(self.expression, self._catalogue).shape)

    def contiguous(self) -> "_Recording":
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (torch.stack, torch.cat):
            kind, parts = composing.Stack if function is torch.stack else composing.Concatenate, args[0]
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            return cls(kind([each.expression for each in parts], axis), parts[0]._catalogue)
        methods = {torch.chunk: cls._chunk, torch.split: cls._split, torch.transpose: cls._transpose}
        method: Any = methods.get(function)
        return method(*args, **kwargs or {}) if method else NotImplemented

    def _chunk(self, chunks: int, dim: int = 0) -> list["_Recording"]:
        return self._split(-(-self.shape[dim] // chunks), dim)

    def _split(self, sizes: int | Sequence[int], dim: int = 0) -> list["_Recording"]:
        length = self.shape[dim]
        edges = (
            [*range(0, length, sizes), length]
            if isinstance(sizes, int)
            else [0, *itertools.accumulate(sizes)]
        )
        if edges[-1] != length:
            raise MismatchError(f"its axis {dim} has {length} entries, and its parts have {edges[-1]}.")
        cuts = (composing.Cut(self.expression, dim, slice(*each)) for each in itertools.pairwise(edges))
        return [_Recording(each, self._catalogue) for each in cuts]

    def _transpose(self, dim0: int, dim1: int) -> "_Recording":
        if len(self.shape) != 2 or dim0 % 2 == dim1 % 2:
            raise TypeError("only the transpose of a matrix is an expression")
        return _Recording(composing.Transpose(self.expression), self._catalogue)

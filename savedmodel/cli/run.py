"""`savedmodel run`."""

import contextlib
import json
from typing import Annotated, Any

import numpy as np
import typer

from formats.dtypes import Array, dtype_name, is_floating
from formats.errors import printable
from savedmodel.cli.choosing import DTypeOption, OverflowOption, TruncateOption, check_truncate, open_array
from savedmodel.cli.options import TagsOption, parse_assignments, split_tags
from savedmodel.cli.output import JsonOption, print_json
from savedmodel.service.inference.json_tensors import to_bytes, to_text

ModelArgument = Annotated[str, typer.Argument(metavar="PATH", help="A SavedModel's directory.")]
SignatureOption = Annotated[
    str | None,
    typer.Option("--signature", metavar="KEY", help="By default serving_default, or the only one."),
]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="A value is JSON or a .npy file. Repeatable."),
]


def command(
    path: ModelArgument,
    signature: SignatureOption = None,
    inputs: InputOption = None,
    tags: TagsOption = None,
    dtype: DTypeOption = None,
    truncate: TruncateOption = False,
    overflow: OverflowOption = None,
    as_json: JsonOption = False,
) -> None:
    """Call one of a SavedModel's signatures. The files never change."""
    from savedmodel import load
    from savedmodel.core.signatures import DEFAULT_SIGNATURE

    check_truncate(dtype, truncate)
    values = _parse_inputs(inputs)
    with load(path, dtype, truncate, tags=split_tags(tags), overflow=overflow or "error") as model:
        if signature is None:
            signature = next(iter(model.signatures)) if len(model.signatures) == 1 else DEFAULT_SIGNATURE
        results = model.signatures[signature](**values) or {}
    if as_json:
        print_json({key: _as_json(value) for key, value in results.items()})
        return
    for key, value in results.items():
        for array in value if isinstance(value, tuple) else [value]:  # a sparse tensor has three
            print(printable(f"{key}: {dtype_name(array.dtype)} {list(array.shape)}"))
            print(np.array2string(array, separator=", "))


def _parse_inputs(assignments: list[str] | None) -> dict[str, Any]:
    return {
        name: _read_npy(name, text) if text.lower().endswith(".npy") else _parse_json(name, text)
        for name, text in parse_assignments(assignments, "--input").items()
    }


def _read_npy(name: str, path: str) -> Array:
    with contextlib.ExitStack() as cleanup:
        checkpoint = open_array(name, path, cleanup).checkpoint
        return checkpoint.read(next(iter(checkpoint.tensors)))


def _parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text, object_hook=to_bytes)
    except (ValueError, RecursionError):
        raise typer.BadParameter(
            f"the value of {name!r} is neither JSON nor a .npy file. Write numbers as [[1.5, 2]], "
            'text as ["word"] and bytes as [{"b64": "AAE="}].'
        ) from None


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if is_floating(value.dtype):
            return value.astype(np.float64).tolist()
        return _as_json(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, complex):
        return {"real": value.real, "imag": value.imag}
    return to_text(value) if isinstance(value, bytes) else value

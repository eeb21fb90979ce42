"""`load`."""

from collections.abc import Container
from typing import Any, Unpack

import jax

from formats.errors import MismatchError
from restore import TensorFuture, Tensors
from restore.frameworks import JaxSpec
from restore.interface import (
    Future,
    Leaf,
    Options,
    Policy,
    Rename,
    RestoreOptions,
    Source,
    derive,
    match,
    open_catalogue,
    plan,
    when_all,
)


def load(
    source: Source,
    like: Any,
    subtree: str | None = None,
    rename: Rename | None = None,
    *,
    narrow: bool = False,
    truncate: bool = False,
    **options: Unpack[RestoreOptions],
) -> Future[Any]:
    """Check the source against `like`, and return at once with a future of the pytree.

    `like` is a pytree of arrays or `ShapeDtypeStruct`s, whose dtypes and shardings the result has. Each leaf
    is the tensor that its dotted path names. The source may hold others too.
    """
    leaves, structure = jax.tree_util.tree_flatten_with_path(like)
    specs = _specs(leaves)
    settings = Options.of(options, writable=True)
    policy = Policy(allow_extra=True, same_kind=True, narrow=narrow, truncate=truncate, subject="`like`")
    with open_catalogue(source, settings, subtree=subtree, rename=rename) as catalogue:
        wanted = [_leaf(name, spec, specs, catalogue) for name, spec in specs.items()]
        restore = plan(match(catalogue, wanted, policy), settings)
    read = restore.start()
    arrays = Tensors(
        {name: derive(TensorFuture(name, read[name].spec), [read[name]], specs[name].make) for name in specs}
    )
    whole: Future[Any] = Future()
    return derive(whole, [when_all(arrays.values())], lambda _: structure.unflatten(arrays.result().values()))


def _specs(leaves: list[tuple[Any, Any]]) -> dict[str, JaxSpec]:
    specs = {}
    for path, leaf in leaves:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in specs:
            raise MismatchError("two leaves of `like` have this dotted path.", tensor=name)
        try:
            specs[name] = JaxSpec.of(leaf)
        except MismatchError as error:
            error.tensor = name
            raise
    return specs


def _leaf(name: str, spec: JaxSpec, siblings: Container[str], stored: Container[str]) -> Leaf:
    # The path of a Flax NNX variable ends in "value", which a file's names may leave out.
    short = name.removesuffix(".value")
    names = [name] if name in stored or short in siblings else [name, short]
    return Leaf(names, spec.dtype, spec.shape, spec.boxes, if_missing="refuse")

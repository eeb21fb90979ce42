"""`load`."""

from collections.abc import Mapping
from typing import Any, Unpack

import jax

from formats.errors import MismatchError, bulleted, describe_unknown
from restore import TensorFuture, Tensors
from restore.interface import (
    Future,
    Item,
    JaxSpec,
    Options,
    Rename,
    RestoreOptions,
    Shards,
    UnknownAndMismatchedError,
    derive,
    when_all,
)
from savedmodel.checkpoints import sources
from savedmodel.checkpoints.sources import Source, Stored


def load(
    source: Source,
    like: Any,
    subtree: str | None = None,
    rename: Rename | None = None,
    **options: Unpack[RestoreOptions],
) -> Future[Any]:
    """Check the source against `like`, and return at once with a future of the pytree.

    `like` is a pytree of arrays or `ShapeDtypeStruct`s, whose dtypes and shardings the result has. Each leaf
    is the tensor that its dotted path names. The source may hold others too.
    """
    leaves, structure = jax.tree_util.tree_flatten_with_path(like)
    specs = _specs(leaves)
    settings = Options(writable=True, **options)
    shardings = {name: spec.stored_sharding for name, spec in specs.items()}
    # With no sharding to fill, the engine chooses, and so may map the file.
    destination = Shards(shardings, settings.memory_limit) if any(shardings.values()) else None
    read, _ = sources.read(
        source, lambda stored: _items(specs, stored), settings, destination, subtree=subtree, rename=rename
    )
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


def _items(specs: Mapping[str, JaxSpec], stored: Mapping[str, Stored]) -> list[Item]:
    items, missing, misfits = [], [], []
    for name, spec in specs.items():
        # The path of a Flax NNX variable ends in "value", which a file's names leave out.
        found = stored.get(name) or stored.get(name.removesuffix(".value"))
        if found is None:
            missing.append(name)
        elif found.shape != spec.shape:
            misfits.append(f"{name!r} has shape {spec.shape}, but is stored as {found.shape}")
        else:
            items.append(Item(name, found.key, spec.dtype))
    if missing or misfits:
        kind = UnknownAndMismatchedError if missing else MismatchError
        raise kind(
            f"the checkpoint does not fit `like`:{bulleted(describe_unknown(missing, stored) + misfits)}"
        )
    return items

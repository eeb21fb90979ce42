"""The variables that a checkpoint is saved from or restored into."""

from collections.abc import Mapping
from typing import Any

from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.values.tree import Owner, Tree, walk


def variable_tree(root: Owner | Mapping[Any, Any]) -> Tree:
    """A mapping of modules plays the part of `tf.train.Checkpoint(model=..., optimizer=...)`."""
    if not isinstance(root, Owner | Mapping):
        raise DeclarationError(f"expected a savedmodel.Module or a mapping, got {type(root).__name__}.")
    return walk(root, Variable, lambda variable: variable.cell)


def is_transient(variable: Variable) -> bool:
    """A loaded graph may have variables that its own checkpoints leave out."""
    return variable._is_loaded and variable.checkpoint_key is None

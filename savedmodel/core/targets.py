"""The variables that a checkpoint is saved from or restored into."""

from collections.abc import Mapping
from typing import Any

from savedmodel.core.function import Function
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.values.tree import Owner, Tree, hidden_leaves, walk


def variable_tree(root: Owner | Mapping[Any, Any]) -> Tree:
    """A mapping of modules plays the part of `tf.train.Checkpoint(model=..., optimizer=...)`."""
    if not isinstance(root, Owner | Mapping):
        raise DeclarationError(f"expected a savedmodel.Module or a mapping, got {type(root).__name__}.")
    tree = walk(root, Variable, lambda variable: variable.cell)
    cells = {variable.cell for variable in tree.leaves.values()}
    for holder, variable in hidden_leaves(root, Variable, ignored=Function):
        if variable.cell not in cells:
            raise DeclarationError(
                f"a {type(holder).__name__} holds a variable that no checkpoint would have. Keep variables "
                "in Modules, lists, tuples and dicts, or take that object out of the module."
            )
    return tree


def is_transient(variable: Variable) -> bool:
    """A loaded graph may have variables that its own checkpoints leave out."""
    return variable._is_loaded and variable.checkpoint_key is None

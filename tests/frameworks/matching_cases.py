"""Every way into a model, from every kind of source, under every rule."""

import contextlib
import itertools
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
import torch

import formats
import restore
import savedmodel
import savedmodel.jax
import savedmodel.torch
from formats import dlpack
from restore import CastError, MismatchError
from restore.frameworks import to_torch
from tests.savedmodel.service.harness import Server, publish

A, B = np.float32([[1, 2], [3, 4]]), np.float32([5, 6, 7])
PLAIN = {"a": A, "b": B}
INEXACT = np.float32([1 + 2**-8 + 2**-9])
CODES = {"weight": restore.cast(A, "float8_e4m3fn"), "weight_scale": np.float32([0.01])}


def like(array, dtype=None):
    return np.zeros(array.shape, formats.dtypes.as_dtype(dtype or array.dtype))


class Rule(NamedTuple):
    """Names that hold one array in `model` are tied. `outcome` is the arrays, or an error and its words."""

    stored: dict
    model: dict
    outcome: object
    options: dict = {}  # noqa: RUF012
    but_not: tuple = ()  # the ways whose models cannot be like this


MODEL, TIED, LENIENT = {"a": like(A), "b": like(B)}, dict.fromkeys("ab", like(A)), {"is_lenient": True}
HALF, LARGE = {"a": like(INEXACT, "float16")}, {"a": np.float32([1e5])}
NO_TIES = ("jax", "manager.load")
RULES = {
    "plain": Rule(PLAIN, MODEL, PLAIN),
    "limits": Rule(
        PLAIN, MODEL, PLAIN, {"workers": 1, "mmap": True, "verify": False, "memory_limit": 1 << 20}
    ),
    "memory": Rule(
        LARGE,
        {"a": np.zeros(1, "complex64")},
        (restore.LimitError, "memory"),
        {"memory_limit": 1, "narrow": True},
    ),
    "unknown option": Rule(PLAIN, MODEL, (TypeError, "verfy"), {"verfy": True}),
    "internal option": Rule(PLAIN, MODEL, (TypeError, "as_bits"), {"as_bits": True}),
    "rename": Rule({"x": A, "b": B}, MODEL, PLAIN, {"rename": {"x": "a"}}),
    "rename a path": Rule({"net.a": A, "net.b": B}, MODEL, PLAIN, {"rename": {"net": ""}}),
    "rename by function": Rule({"A": A, "B": B}, MODEL, PLAIN, {"rename": str.lower}),
    "collision": Rule(
        PLAIN, MODEL, (MismatchError, "(one name|place of) 'a'"), {"rename": {"a": "a", "b": "a"}}
    ),
    "subtree": Rule({"net.a": A, "net.b": B, "ema.a": -A}, MODEL, PLAIN, {"subtree": "net"}),
    "no such subtree": Rule(PLAIN, MODEL, (restore.TensorNotFoundError, "no subtree"), {"subtree": "net"}),
    "wrappers": Rule({"module._orig_mod.a": A, "module._orig_mod.b": B}, MODEL, PLAIN),
    "missing": Rule({"a": A}, MODEL, (MismatchError, "no tensor named 'b'")),
    "extra": Rule(PLAIN, {"a": like(A)}, (MismatchError, "takes the tensor 'b'"), but_not=("jax",)),
    "lenient": Rule({"a": A, "c": B}, MODEL, {"a": A, "b": like(B)}, LENIENT, but_not=("jax",)),
    "fills nothing": Rule({"x": A}, MODEL, (MismatchError, "no tensor named 'a'|none of its"), LENIENT),
    "shape": Rule({"a": A, "b": A}, MODEL, (MismatchError, r"'b' has shape \(3,\)"), LENIENT),
    "widen": Rule({"a": np.float16(A)}, {"a": like(A)}, {"a": A}),
    "round": Rule(
        {"a": INEXACT},
        {"a": like(INEXACT, "bfloat16")},
        {"a": restore.cast([1 + 2**-7], "bfloat16")},
        {"narrow": True},
    ),
    "truncate": Rule(
        {"a": INEXACT},
        {"a": like(INEXACT, "bfloat16")},
        {"a": restore.cast([1], "bfloat16")},
        {"truncate": True},
    ),
    "overflow": Rule(LARGE, HALF, (CastError, "overflow"), {"narrow": True}),
    "ignore overflow": Rule(LARGE, HALF, {"a": np.float16([np.inf])}, {"narrow": True, "overflow": "ignore"}),
    "integers as floats": Rule({"a": np.int8(A)}, {"a": like(A)}, (MismatchError, "stored as int8"), LENIENT),
    "floats as integers": Rule(
        {"a": A}, {"a": like(A, "int32")}, (MismatchError, "stored as float32"), LENIENT
    ),
    "asked for": Rule({"a": np.int8(A)}, {"a": like(A)}, {"a": A}, {"narrow": True}),
    "dropped scales": Rule(
        CODES, {"weight": like(A)}, (MismatchError, "same way.$"), LENIENT | {"narrow": True}
    ),
    "kept scales": Rule(CODES, {name: like(each) for name, each in CODES.items()}, CODES),
    "equal ties": Rule({"a": A, "b": A.copy()}, TIED, {"a": A, "b": A}),
    "half a tie": Rule({"b": A}, TIED, {"a": A, "b": A}, but_not=NO_TIES),
    "unequal ties": Rule({"a": A, "b": -A}, TIED, (MismatchError, "are tied"), LENIENT, but_not=NO_TIES),
}


def members(model, make):
    made = {id(array): make(array) for array in model.values()}
    return {name: made[id(array)] for name, array in model.items()}


def own_module(model):
    module = savedmodel.Module()
    for name, variable in members(model, savedmodel.Variable).items():
        setattr(module, name, variable)
    return module, lambda: {name: getattr(module, name).numpy() for name in model}


def torch_module(model):
    module = torch.nn.Module()
    for name, tensor in members(model, lambda each: to_torch(each.copy())).items():
        module.register_buffer(name, tensor)
    return module, lambda: {name: dlpack.to_host(each) for name, each in module.state_dict().items()}


def allowances(is_lenient):
    return {"allow_missing": is_lenient, "allow_extra": is_lenient}


def into_own_module(source, model, is_lenient=False, **options):
    module, values = own_module(model)
    module.restore(source, **allowances(is_lenient), **options).result()
    return values()


def into_torch(call):
    def run(source, model, is_lenient=False, **options):
        module, values = torch_module(model)
        call(module, source, strict=not is_lenient, **options).result()
        return values()

    return run


def into_jax(source, model, is_lenient=False, **options):
    return jax.tree.map(np.asarray, savedmodel.jax.load(source, model, **options).result())


def resume(make):
    def run(directory, model, is_lenient=False, **options):
        module, values = make(model)
        savedmodel.CheckpointManager(directory).restore(module, **allowances(is_lenient), **options)
        return values()

    return run


def load_step(directory, model, is_lenient=False, **options):
    return savedmodel.CheckpointManager(directory).load(like=model, **allowances(is_lenient), **options)


WAYS = {
    "Module.restore": into_own_module,
    "torch.load": into_torch(savedmodel.torch.load),
    "torch.swap": into_torch(savedmodel.torch.swap),
    "jax": into_jax,
}
MANAGERS_WAYS = {
    "manager.restore of a Module": resume(own_module),
    "manager.restore of a torch module": resume(torch_module),
    "manager.load": load_step,
}


def nested(arrays):
    """A wrapper's levels are within the keys of a state dict."""
    tree = {}
    for name, array in arrays.items():
        head, _, rest = name.partition(".")
        if rest and head != "module":
            tree.setdefault(head, {})[rest] = array
        else:
            tree[name] = array
    return tree


def sources(stored, name, client, cleanup):
    """Each is made anew for each way, as a model may take its memory."""
    Path(name).mkdir()
    formats.write(file := f"{name}/m.safetensors", stored)
    formats.write(f"{name}/base", {key: like(each) for key, each in stored.items()})
    formats.write(f"{name}/m.delta", stored, base=f"{name}/base")
    savedmodel.CheckpointManager(f"{name}/run").save(nested(stored), step=1).result()
    held = cleanup.enter_context(restore.testing.held(stored))
    held.release()
    return {
        "file": lambda: file,
        "open checkpoint": lambda: cleanup.enter_context(formats.open(file)),
        "delta": lambda: f"{name}/m.delta",
        "step": lambda: f"{name}/run",
        "held": lambda: held,
        "Tensors": lambda: restore.load(file),
        "mapped Tensors": lambda: restore.load(file, mmap=True),
        "PyTorch's Tensors": lambda: restore.load(file, framework="torch"),
        "Tensors of a step": lambda: restore.load(f"{name}/run"),
        "service": lambda: client.tensors(name),
    }


def check(way, source, rule):
    if isinstance(rule.outcome, dict):
        described = (
            {name: (each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()}
            for arrays in (way(source, rule.model, **rule.options), rule.outcome)
        )
        assert next(described) == next(described)
    else:
        with pytest.raises(rule.outcome[0], match=rule.outcome[1]):
            way(source, rule.model, **rule.options)


def test_every_way_in_from_every_source_under_every_rule():
    root, failures = Path("root").absolute(), []
    for name, rule in RULES.items():
        publish(root, name.replace(" ", "_"), 1, rule.stored)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(warnings.catch_warnings(action="error", category=RuntimeWarning))
        client = cleanup.enter_context(savedmodel.connect(cleanup.enter_context(Server(root)).socket))
        for name, rule in RULES.items():
            kinds = sources(rule.stored, name.replace(" ", "_"), client, cleanup)
            for way, kind in [*itertools.product(WAYS, kinds), *itertools.product(MANAGERS_WAYS, ["step"])]:
                try:
                    if way not in rule.but_not:
                        check((WAYS | MANAGERS_WAYS)[way], kinds[kind](), rule)
                except (Exception, pytest.fail.Exception) as error:
                    failures.append(f"{name}: {way} from {kind}: {error!r:.300}")
    assert not failures, "\n".join(failures)

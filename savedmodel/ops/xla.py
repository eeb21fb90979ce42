"""XlaCallModule, which holds a whole JAX function as StableHLO. The `jax` extra compiles and runs it."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from formats.dtypes import DType, Shape
from formats.errors import CorruptCheckpointError, UnsupportedError
from formats.extras import require
from savedmodel.ops.common import Value
from savedmodel.ops.op import Kernel, plain, row

_VERSIONS = range(5, 11)  # of the op's calling convention
_MOST_EXECUTABLES = 32  # for each node; one is compiled for each set of input shapes

_DIALECTS = frozenset({"builtin", "chlo", "func", "sdy", "shape", "stablehlo"})
_HOST_TRANSFERS = frozenset({"stablehlo.infeed", "stablehlo.outfeed", "stablehlo.recv", "stablehlo.send"})
# The custom calls that XLA rewrites into its own ops. Any other names native code or a Python callback.
_OWN_CALLS = frozenset(
    {"shape_assertion", "Sharding", "ApproxTopK", "TopK", "mhlo.erf", "mhlo.tan", "mhlo.topk"}
    | {"Eigh", "LuDecomposition", "Qr", "ProductOfElementaryHouseholderReflectors"}
    | {f"stablehlo.dynamic_{op}" for op in ("approx_top_k", "reduce_window", "rng_bit_generator", "top_k")}
)


def _import(name: str) -> Any:
    return require(name, "jax", "a model exported from JAX")


def _call_module(
    *,
    version: int,
    module: bytes,
    dim_args_spec: tuple[bytes, ...] = (),
    platforms: tuple[bytes, ...] = (),
    function_list: tuple[str, ...] = (),
    has_token_input_output: bool = False,
    disabled_checks: tuple[bytes, ...] = (),
) -> Kernel:
    if version not in _VERSIONS or dim_args_spec:
        raise UnsupportedError(f"its version is {version}; {_VERSIONS[0]} to {_VERSIONS[-1]} are supported.")
    if function_list or has_token_input_output:
        raise UnsupportedError("it calls out of XLA, to TensorFlow functions or for side effects.")
    if platforms and b"CPU" not in platforms and b"platform" not in disabled_checks:
        raise UnsupportedError(
            f"it was exported for {b', '.join(platforms).decode()}. Export it for the CPU."
        )
    jax = _import("jax")
    with _context():
        _check_calls(_parse(module))
    # A module for several platforms takes the number of the present one first.
    leading = [np.int32(platforms.index(b"CPU") if b"CPU" in platforms else 0)] * (len(platforms) > 1)
    compile_for = functools.lru_cache(_MOST_EXECUTABLES)(functools.partial(_compile, module, leading))

    def run(*inputs: Value) -> Value:
        try:
            executable = compile_for(*[(each.shape, each.dtype) for each in inputs])
            with jax.enable_x64():  # or JAX would narrow 64-bit inputs
                buffers = jax.device_put(list(inputs), executable.local_devices()[0])
            return list(map(np.asarray, executable.execute(buffers)))
        except RuntimeError as error:
            raise ValueError(str(error).splitlines()[0]) from None

    return run


def _context() -> Any:
    return _import("jax.interpreters.mlir").make_ir_context()


def _parse(serialized: bytes) -> Any:
    context = _import("jax.extend.mlir.ir").Context.current
    try:
        return _import("jax.extend.mlir").deserialize_portable_artifact(serialized, context)
    except (RuntimeError, ValueError):
        raise UnsupportedError("its StableHLO is damaged, or newer than the installed JAX.") from None


def _check_calls(module: Any) -> None:
    """Refuse a module that would run anything but XLA's own kernels."""
    pending, foreign = [module.operation], set()
    for operation in pending:
        name = operation.name
        if name == "stablehlo.custom_call":
            if (target := operation.attributes["call_target_name"].value) not in _OWN_CALLS:
                foreign.add(target)
        elif name in _HOST_TRANSFERS or name.partition(".")[0] not in _DIALECTS:
            foreign.add(name)
        blocks = (block for region in operation.regions for block in region.blocks)
        pending += (each.operation for block in blocks for each in block.operations)
    if foreign:
        raise UnsupportedError(f"it calls out of XLA, to {', '.join(map(repr, sorted(foreign)))}.")


def _compile(serialized: bytes, leading: Sequence[Value], *inputs: tuple[Shape, DType]) -> Any:
    """An executable for these inputs, with each symbolic size resolved and its constraints checked."""
    ir, backend = _import("jax.extend.mlir.ir"), _import("jax.extend.backend")
    with _context(), ir.Location.unknown():
        module, bytecode = _parse(serialized), io.BytesIO()
        _wrap_main(module, leading, inputs)
        module.operation.write_bytecode(bytecode)
    refined = _import("jax.extend.mlir").refine_polymorphic_shapes(
        bytecode.getvalue(), enable_shape_assertions=True, validate_static_shapes=True, enable_shardy=True
    )
    client, options = backend.get_backend("cpu"), backend.get_compile_options(1, 1)
    options.executable_build_options.use_shardy_partitioner = True
    return client.compile_and_load(refined, client.local_devices()[:1], options)


def _wrap_main(module: Any, leading: Sequence[Value], inputs: Sequence[tuple[Shape, DType]]) -> None:
    """Give the module a new `main` of static shapes, which passes `leading` and its inputs to the old one."""
    ir, mlir = _import("jax.extend.mlir.ir"), _import("jax.interpreters.mlir")
    func, stablehlo = (_import(f"jax.extend.mlir.dialects.{name}") for name in ("func", "stablehlo"))
    symbols = ir.SymbolTable(module.operation)
    if "main" not in symbols or len(symbols["main"].type.inputs) != len(leading) + len(inputs):
        raise CorruptCheckpointError("the graph is damaged: an XlaCallModule does not fit its module.")
    inner = symbols["main"]
    inner.attributes["sym_name"] = ir.StringAttr.get("main of any shape")
    inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
    types = [ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype)) for shape, dtype in inputs]
    for (shape, _), wanted in zip(inputs, inner.type.inputs[len(leading) :], strict=True):
        sizes = tuple(None if size < 0 else size for size in wanted.shape)
        if len(sizes) != len(shape) or any(a not in (None, b) for a, b in zip(sizes, shape, strict=True)):
            raise ValueError(f"an input of shape {shape} does not fit {sizes}")
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", (types, inner.type.results))
    with ir.InsertionPoint(main.add_entry_block()):
        arguments = zip(inner.type.inputs, [*map(mlir.ir_constant, leading), *main.arguments], strict=True)
        func.ReturnOp(func.CallOp(inner, [stablehlo.convert(*pair) for pair in arguments]).results)


OPS = {
    # Not foldable, so that listing a model's missing ops never runs XLA's compiler.
    "XlaCallModule": row(
        _call_module,
        lambda attributes: {"output": len(attributes["Tout"])},
        "Sout Tin Tout use_shardy_partitioner",
        foldable=False,
    ),
    "XlaSharding": plain(lambda x: x, ignores="T sharding unspecified_dims"),
}

"""A module's interface in MLIR's `tf_saved_model` dialect, without weights or function bodies."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from formats import dtypes
from savedmodel.core.calling import Specialization
from savedmodel.core.function import Function
from savedmodel.core.variable import Variable
from savedmodel.values import nest
from savedmodel.values.nest import IndexPath
from savedmodel.values.specs import SparseSpec, TensorSpec
from savedmodel.values.tree import Tree

_SPECIAL_TYPES = {
    "bool": "i1",
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    "string": "!tf_type.string",
}


def to_mlir(tree: Tree, signatures: Mapping[str, Function]) -> str:
    graph = tree.graph
    lines, symbols = [], {}
    taken: set[str] = set()
    for node, variable in tree.leaves.items():
        if isinstance(variable, Variable):
            symbols[variable.cell] = symbol = _quoted(f"__sm_node{node}__{graph.names[node]}")
            lines.append(
                f'  "tf_saved_model.global_tensor"() {{is_mutable, sym_name = {symbol}, '
                f"{_exported(graph.exported_names(node), taken)}, type = {_type(variable.spec)}}} : () -> ()"
            )
    functions = [(graph.exported_names(node), each) for node, each in tree.leaves.items() if callable(each)]
    named = {name for names, _ in functions for name in names}
    functions += [((f"signatures.{key}" if key in named else key,), each) for key, each in signatures.items()]
    for number, (names, function) in enumerate(functions):
        for position, trace in enumerate(function.traces):
            # The dialect has one trace to a name.
            exported = _exported([f"{name}#{position}" if position else name for name in names], taken)
            access = function.definition.access[trace]
            used = (access.reads | access.writes).values()
            bound = {symbols[each.cell]: each.spec for each in used if each.cell in symbols}
            lines += _function(f"{number}_{position}", exported, trace, bound)
    return "\n".join(["module attributes {tf_saved_model.semantics} {", *lines, "}\n"])


def _function(label: str, exported: str, trace: Specialization, bound: Mapping[str, TensorSpec]) -> list[str]:
    inputs, results = list(_leaves(trace.inputs)), list(_leaves(trace.outputs))
    inputs += [
        (f"tensor<!tf_type.resource<{_type(spec)}>>", f"{{tf_saved_model.bound_input = @{symbol}}}")
        for symbol, spec in bound.items()
    ]
    arguments = [f"%arg{position}" for position in range(len(inputs))]
    parameters = ", ".join(
        f"{name}: {kind} {attr}" for name, (kind, attr) in zip(arguments, inputs, strict=True)
    )
    input_types, result_types = (", ".join(kind for kind, _ in each) for each in (inputs, results))
    values = ", ".join(f"%0#{position}" for position in range(len(results)))
    return [
        f"  func.func @function_{label}({parameters}) -> ({', '.join(map(' '.join, results))}) "
        f"attributes {{{exported}}} {{",
        f"    {f'%0:{len(results)} = ' if results else ''}func.call @body_{label}({', '.join(arguments)}) "
        f": ({input_types}) -> ({result_types})",
        f"    return {values} : {result_types}" if results else "    return",
        "  }",
        f"  func.func private @body_{label}({input_types}) -> ({result_types})",
    ]


def _leaves(specs: Mapping[IndexPath, TensorSpec]) -> Iterator[tuple[str, str]]:
    for path, spec in specs.items():
        if isinstance(spec, SparseSpec):
            yield from _leaves({(*path, position): part for position, part in enumerate(spec.parts)})
        else:
            labels = ", ".join(_quoted(label) if isinstance(label, str) else str(label) for label in path)
            yield _type(spec), f"{{tf_saved_model.index_path = [{labels}]}}"


def _exported(names: Sequence[str], taken: set[str]) -> str:
    """The verifier wants each name once in the module, though a TF1 variable may have a signature's."""
    kept = []
    for name in names:
        kept.append(nest.unique(name, taken))
        taken.add(kept[-1])
    return f"tf_saved_model.exported_names = [{', '.join(map(_quoted, kept))}]"


def _type(spec: TensorSpec) -> str:
    sizes: Iterable[object] = (
        "*" if spec.shape is None else ("?" if each is None else each for each in spec.shape)
    )
    return f"tensor<{''.join(f'{size}x' for size in sizes)}{_element_type(dtypes.dtype_name(spec.dtype))}>"


def _element_type(name: str) -> str:
    if name in _SPECIAL_TYPES:
        return _SPECIAL_TYPES[name]
    width, _, layout = name.partition("_")
    return re.sub("float|nt", lambda found: "f" if found[0] == "float" else "", width) + layout.upper()


def _quoted(text: str) -> str:
    data = text.encode("utf-8", "surrogateescape")
    return (
        '"'
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in data)
        + '"'
    )

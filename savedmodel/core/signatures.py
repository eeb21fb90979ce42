"""The flat view of a declared function that serving tools use: keywords in, a dict out."""

from collections import Counter
from collections.abc import Mapping, Sequence

from savedmodel.core.calling import Parameters, Specialization, keyword_parameters
from savedmodel.values import nest
from savedmodel.values.nest import IndexPath
from savedmodel.values.specs import TensorSpec

DEFAULT_SIGNATURE = "serving_default"


def flatten_trace(trace: Specialization, parameters: Parameters) -> tuple[Specialization, Parameters]:
    """The same program, with a key for each leaf."""
    named = {}
    for (first, *rest), spec in trace.inputs.items():
        if isinstance(first, int):
            first = parameters.names[first] if first < len(parameters.names) else f"input_{first}"
        named[first, *rest] = spec
    inputs, outputs = _keyed(named), _keyed(trace.outputs)
    return Specialization(
        trace.program, kwargs=inputs, results=outputs, lacks=trace.lacks
    ), keyword_parameters(inputs)


def _keyed(specs: Mapping[IndexPath, TensorSpec]) -> dict[str, TensorSpec]:
    """Each leaf under its last key, or its whole path where that would be another's too."""
    short = [_last_key(path) or f"output_{position}" for position, path in enumerate(specs)]
    counts = Counter(short)
    taken = {key for key, count in counts.items() if count == 1}
    keyed = {}
    for key, (path, spec) in zip(short, specs.items(), strict=True):
        if counts[key] > 1:
            key = nest.unique("_".join(map(str, path)), taken)
            taken.add(key)
        keyed[key] = spec
    return keyed


def _last_key(path: Sequence[str | int]) -> str | None:
    return next((label for label in reversed(path) if isinstance(label, str)), None)

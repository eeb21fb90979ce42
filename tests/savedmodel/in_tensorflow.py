"""What TensorFlow makes of a SavedModel. Pass these functions to the oracle."""

import re

import numpy as np

from formats.dtypes import as_tensor
from savedmodel.values import nest


def run_session(path, calls, tags=("serve",)):
    """The results of (signature key, inputs) calls, made in turn through the session loader."""
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, list(tags), str(path)).signature_def
        return [
            session.run(
                {label: info.name for label, info in signatures[key].outputs.items()},
                {signatures[key].inputs[label].name: value for label, value in inputs.items()},
            )
            for key, inputs in calls
        ]


def run_signatures(path, calls, tags=None):
    """The same through `tf.saved_model.load`."""
    import tensorflow as tf

    model = tf.saved_model.load(str(path), tags)
    return [
        _arrays(model.signatures[key](**tf.nest.map_structure(tf.constant, inputs))) for key, inputs in calls
    ]


def run_functions(path, calls):
    """The results of (dotted name, positional arguments) calls through `tf.saved_model.load`."""
    import tensorflow as tf

    model, results = tf.saved_model.load(str(path)), []
    for name, args in calls:
        function = model
        for label in name.split("."):
            function = function[int(label)] if label.isdigit() else getattr(function, label)
        results.append(
            _arrays(
                function(
                    *nest.map_with_paths(
                        lambda _, leaf: (
                            tf.constant(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf
                        ),
                        args,
                    )
                )
            )
        )
    return results


def _arrays(structure):
    return nest.map_with_paths(lambda _, tensor: tensor.numpy(), structure)


def imported_interface(path):
    import tensorflow as tf

    return interface(tf.mlir.experimental.convert_saved_model(str(path), ""))


def imported_signatures(path):
    import tensorflow as tf

    return interface(tf.mlir.experimental.convert_saved_model_v1(str(path), "", "serve", True, False))


def verified_interface(text):
    """The interface of MLIR text, once TensorFlow has parsed, verified and printed it."""
    import tensorflow as tf

    return interface(tf.mlir.experimental.run_pass_pipeline(text, "canonicalize"))


def interface(text):
    """Each variable's exported names, and by those each function's inputs and outputs as {path: type}."""
    variables, functions = set(), {}
    leaf = r'(tensor<[^ ]*>) \{[^{}]*?tf_saved_model\.index_path = (\[(?:"[^"]*"|[^\]"])*\])'
    for line in text.splitlines():
        if not (found := re.search(r'tf_saved_model\.exported_names = \[((?:"[^"]*"|, )*)\]', line)):
            continue
        names = tuple(re.findall(r'"([^"]*)"', found[1]))
        if "global_tensor" in line and "is_mutable" in line:
            variables.add(names)
        elif "func.func" in line:
            inputs, _, outputs = line.partition(") -> ")
            functions[names] = tuple(
                {path: kind for kind, path in re.findall(leaf, part)} for part in (inputs, outputs)
            )
    return variables, functions


def assert_same(ours, theirs, rtol=1e-5, atol=1e-6):
    """Equal structures, dtypes and shapes, and values within rounding."""
    ours, theirs = nest.flatten(ours), nest.flatten(theirs)
    assert list(ours) == list(theirs)
    for path, expected in theirs.items():
        found, expected = as_tensor(ours[path]), as_tensor(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(found, expected, rtol, atol, err_msg=str(path))
        else:
            np.testing.assert_array_equal(found, expected, str(path))


def run_here(model, calls):
    return [model.signatures[key](**inputs) for key, inputs in calls]

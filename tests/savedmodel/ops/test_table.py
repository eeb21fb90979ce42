"""Every row of the table, against TensorFlow and against the contract of a kernel."""

import inspect
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from savedmodel.ops import OPS
from savedmodel.ops.op import merge
from tests.savedmodel.ops import cases, media_cases, numeric_cases, sparse_cases, text_cases
from tests.savedmodel.ops.harness import assert_same, flatten, run, run_in_tensorflow

FAMILIES = cases.FAMILIES | {
    family.__name__: family
    for module in (media_cases, numeric_cases, sparse_cases, text_cases)
    for family in module.FAMILIES
}
# TensorFlow 2 has dropped this op. The taxi model of the corpus uses it.
FROM_CONTRIB = "BucketizeWithInputBoundaries"


def _attempt(runner, case, errors):
    try:
        results = runner(case.op, *case.inputs, **case.attributes)
    except errors as error:
        assert case.fails, f"{runner.__name__}: {error}"
        return []
    assert not case.fails, f"{runner.__name__} accepts it"
    if case.op.startswith(("EncodeJpeg", "EncodePng")):  # the files differ in their headers, not their pixels
        files = results[0].ravel()
        return [np.array(results[0].shape), *(np.asarray(Image.open(io.BytesIO(each))) for each in files)]
    return results[:3] if case.op.startswith("FusedBatchNorm") else results  # the rest are scratch space


def disagreements(family):
    import tensorflow as tf

    found = []
    for case in FAMILIES[family]():
        try:
            theirs = _attempt(run_in_tensorflow, case, tf.errors.OpError)
            for actual, expected in zip(_attempt(run, case, (ValueError, IndexError)), theirs, strict=True):
                assert_same(actual, expected)
        except Exception as error:
            found.append(f"{case}: {' '.join(str(error).split())[:400]}")
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_refusals_are_tensorflows(oracle, family):
    found = oracle(disagreements, family)
    assert not found, "\n".join(found)


def definition_mismatches():
    from tensorflow.python.framework import op_def_registry

    from formats.dtypes import from_number
    from formats.protos.tensors import decode_shape

    def default_of(attribute):
        value = attribute.default_value
        if attribute.type == "type":
            return from_number(value.type).dtype
        if attribute.type == "list(int)":
            return tuple(value.list.i)
        if attribute.type.startswith("list"):
            return () if not value.list.ByteSize() else value.list
        if attribute.type == "shape":
            return decode_shape(value.shape)
        return (
            pytest.approx(value.f) if attribute.type == "float" else getattr(value, value.WhichOneof("value"))
        )

    found = []
    for name, row in OPS.items():
        if name == FROM_CONTRIB:
            continue
        definition, taken = op_def_registry.get(name), inspect.signature(row.bind).parameters
        if "specs" in taken:  # the older ops for sequences hand these to the newest
            newer = inspect.signature(OPS["ParseSequenceExampleV2"].bind).parameters
            taken = {key: each for key, each in (newer | taken).items() if not re.search("specs|ragged", key)}
        if sorted([*taken, *row.ignores]) != sorted(each.name for each in definition.attr):
            found.append(f"{name}: attributes")
        for each in definition.attr:
            if (
                each.name in taken
                and each.HasField("default_value")
                and taken[each.name].default != default_of(each)
            ):
                found.append(f"{name}: default of {each.name}")
        values = {each.name: 2 if each.type == "int" else (None, None) for each in definition.attr}
        ours = row.outputs(values) if callable(row.outputs) else dict.fromkeys(row.outputs, 1)
        theirs = [
            (each.name, 2 if each.number_attr or each.type_list_attr else 1) for each in definition.output_arg
        ]
        if list(ours.items()) != theirs:
            found.append(f"{name}: outputs")
    return found


def test_attributes_defaults_and_output_names_are_tensorflows(oracle):
    assert oracle(definition_mismatches) == []


def test_every_op_has_a_case():
    tested = {case.op for family in FAMILIES.values() for case in family()}
    # These give or take values that are no arrays, or are random, so other tests run them.
    elsewhere = "TensorList|TensorArray|Xla|Optional|Variant|^(Random|TruncatedNormal|Multinomial)"
    tested |= {FROM_CONTRIB, "BoostedTreesBucketize"}  # TensorFlow no longer has their kernels
    assert {name for name in OPS.keys() - tested if not re.search(elsewhere, name)} == set()


def _another_form(x):
    """The same value as a NumPy scalar, or with no axis contiguous."""
    if x.ndim == 0:
        return x if x.dtype == object else x[()]
    return np.stack([x.T, x.T], -1)[..., 0].T


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_take_any_layout_and_refuse_bad_input(family):
    for case in FAMILIES[family]():
        if case.fails:
            with pytest.raises((ValueError, IndexError)):
                run(case.op, *case.inputs, **case.attributes)
            continue
        expected = run(case.op, *case.inputs, **case.attributes)  # these inputs are read-only
        actual = run(case.op, *map(_another_form, flatten(case.inputs)), **case.attributes)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, str(case))


def test_an_op_cannot_be_defined_twice():
    with pytest.raises(ValueError, match="defined twice: Abs"):
        merge(OPS, {"Abs": OPS["Abs"]})


def test_the_manual_lists_exactly_these_ops():
    page = (Path(__file__).parents[3] / "docs" / "ops.md").read_text()
    rows = page.partition("| Family | Ops |\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    assert sorted(name for row in rows for name in row.split("|")[2].strip().split(", ")) == sorted(OPS)

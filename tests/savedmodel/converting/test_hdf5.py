"""HDF5 to HDF5 keeps groups and attributes."""

import h5py
import numpy as np
import pytest

import formats
from tests.savedmodel.cli.running import run


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("m.h5", "w") as root:
        root.attrs.update(model_config="é" * 100_000, backend=np.bytes_("tensorflow"), none=h5py.Empty("f"))
        layers = root.create_group("model_weights")
        layers.attrs["layer_names"] = [b"input", b"dense"]
        layers.create_group("input").attrs["weight_names"] = []
        layers["dense/dense/kernel:0"] = np.ones((2, 2), np.float32)
        layers["dense/dense/kernel:0"].attrs["units"] = np.int16([1, 2])
        layers["dense"].attrs["weight_names"] = np.array([b"dense/kernel:0"])
        root["optimizer_weights/step"] = 3
        root["optimizer_weights"].attrs["weight_names"] = ["step"]


def attributes(path, group="/"):
    def of(member):
        return {
            name: (repr(value), member.attrs.get_id(name).dtype)
            for name, value in member.attrs.items()
            if not name.startswith("savedmodel.")
        }

    with h5py.File(path) as root:
        found = {"": of(root[group])}
        root[group].visititems(lambda name, member: found.update({name: of(member)}))
    return found


def test_a_save_in_place_keeps_every_group_and_attribute():
    before = attributes("m.h5")
    for dtype in ("float16", "float64"):
        run(f"save m.h5 m.h5 --dtype {dtype} --overwrite")
        assert attributes("m.h5") == before
        run("verify m.h5")


def test_attributes_follow_what_is_chosen_and_renamed():
    before = attributes("m.h5")
    run("save m.h5 lean.h5 --exclude 'optimizer_weights/*'")
    assert attributes("lean.h5") == {path: each for path, each in before.items() if "optimizer" not in path}
    run("save m.h5 weights.h5 --subtree model_weights")
    run("save m.h5 moved.h5 --rename model_weights/=w/ --force")
    assert attributes("weights.h5") == attributes("moved.h5", "w") == attributes("m.h5", "model_weights")


@pytest.mark.parametrize("options", ["--exclude '*kernel*'", "--rename kernel=w", "--dtype bfloat16"])
def test_a_result_that_keras_could_not_load_needs_force(options):
    with pytest.raises(formats.UnsupportedError, match="Keras (could not|cannot)"):
        run(f"save m.h5 out.h5 {options}")
    run(f"save m.h5 out.h5 {options} --force")
    assert "model_config" in attributes("out.h5")[""]


def test_a_reference_is_not_copied_to_where_it_would_dangle():
    with h5py.File("m.h5", "a") as root:
        root.attrs["best"] = root["optimizer_weights"].ref
    with pytest.raises(formats.UnsupportedError, match="'best' of '/' refers"):
        run("save m.h5 out.h5")


def convert_and_predict(package, root):
    keras = __import__(package)
    layers = [keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
    model, x = keras.Sequential(layers), np.ones((1, 3), np.float32)
    model.compile("adam", "mse")
    model.fit(x, x[:, :1], verbose=0)
    model.save(whole := f"{root}/whole.h5")
    model.save_weights(weights := f"{root}/only.weights.h5")
    for path in (whole, weights):
        run(f"save {path} {path} --dtype float64 --overwrite")
    filled = keras.models.clone_model(model)
    filled.load_weights(weights)
    return [float(each(x)[0, 0]) for each in (model, filled, keras.models.load_model(whole, compile=False))]


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_keras_loads_the_result(oracle, package, tmp_path):
    expected, *found = oracle(convert_and_predict, package, tmp_path)
    assert found == [expected, expected]

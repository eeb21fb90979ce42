import pickle
from pathlib import Path

import restore
import savedmodel


def test_a_module_that_the_first_release_pickled_opens_whole():
    pickled = Path(__file__).parents[1] / "data" / "released" / "module.pickle"
    module, spec, handle = pickle.loads(pickled.read_bytes())
    assert module.tied is module.layers[0] and module.variables["unset"].shape == (3,)
    module.tied.assign_add(1)
    assert module.variables["layers.0"].numpy().tolist() == [2, 3]
    assert spec == savedmodel.TensorSpec([None, 2], "int32") and handle == restore.VarHandle(
        "c", "n", "int8", [1]
    )

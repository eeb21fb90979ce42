"""Slices of one tensor, each over restoring all of it in the same way."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import formats
import restore
from benchmarks.harness import Row, ratios, warm

_TENSORS: dict[str, tuple[tuple[int, ...], str]] = {
    "matrix": ((5003, 6151), "float32"),
    "narrow": ((1_000_003, 48), "float16"),
    "cube": ((61, 517, 1031), "int8"),
    "small": ((509, 1021), "float32"),
}
_SLICES = {
    "half the columns": lambda size: np.s_[..., size // 2 :],
    "an eighth of the columns": lambda size: np.s_[..., size // 8 : size // 4],
    "one column": lambda size: np.s_[..., 5],
    "all columns but one": lambda size: np.s_[..., 1:],
    "every second column": lambda size: np.s_[..., ::2],
    "every third row": lambda size: np.s_[::3],
    "an inner box": lambda size: np.s_[3:40, 7:-20],
}


def run(directory: Path, repeats: int) -> list[Row]:
    found: dict[tuple[str, bool], list[Row]] = {}
    for name, (shape, dtype) in _TENSORS.items():
        path = directory / f"{name}.safetensors"
        formats.write(path, {"w": np.random.default_rng(0).integers(-99, 99, shape, np.int8).astype(dtype)})
        warm(directory)
        for cast in (None, "bfloat16") if name == "matrix" else (None,):
            for verify in (True, False):
                slices = {"whole": None} | {case: make(shape[-1]) for case, make in _SLICES.items()}
                seconds: dict[str, list[float]] = {case: [] for case in slices}
                for _ in range(repeats + 1):
                    for case, index in slices.items():
                        seconds[case].append(_time(path, index, dtype=cast, verify=verify))
                for case in _SLICES:
                    note = f"{name}{' cast' if cast else ''}, {dtype} {shape}"
                    samples = ratios(seconds[case][1:], seconds["whole"][1:])
                    label = f"{case}, {'verified' if verify else 'unverified'}: worst time over the whole"
                    found.setdefault((case, verify), []).append(Row(label, samples, at_most=1, note=note))
        path.unlink()
    return [max(rows, key=lambda row: row.median) for rows in found.values()]


def _time(path: Path, index: Any, **options: Any) -> float:
    started = time.perf_counter()
    result = restore.load(path, slices=None if index is None else {"w": index}, **options).result()
    seconds = time.perf_counter() - started
    del result
    return seconds

"""Slices of tensors, each over restoring all of them in the same way; and the bytes that slices read."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import formats
import restore
from benchmarks.harness import Row, bytes_read, ratios, warm
from formats.layout.boxes import select
from formats.writing import describe, parts

_TENSORS: dict[str, tuple[tuple[int, ...], str, int]] = {  # with how many there are
    "matrix": ((5003, 6151), "float32", 1),
    "narrow": ((1_000_003, 48), "float16", 1),
    "cube": ((61, 517, 1031), "int8", 1),
    "records": ((3_000_017, 29), "int8", 1),
    "small": ((509, 1021), "float32", 1),
    "many": ((43, 37), "float32", 3000),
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
    for name, (shape, dtype, count) in _TENSORS.items():
        path = directory / f"{name}.safetensors"
        array = np.random.default_rng(0).integers(-99, 99, shape, np.int8).astype(dtype)
        formats.write(path, arrays := {f"w{number}": array for number in range(count)})
        warm(directory)
        for cast in (None, "bfloat16") if name == "matrix" else (None,):
            for verify in (True, False):
                cuts = {case: dict.fromkeys(arrays, make(shape[-1])) for case, make in _SLICES.items()}
                slices = {"whole": None} | cuts
                seconds: dict[str, list[float]] = {case: [] for case in slices}
                for _ in range(repeats + 1):
                    for case, cut in slices.items():
                        seconds[case].append(_time(path, slices=cut, dtype=cast, verify=verify))
                for case in _SLICES:
                    note = f"{name}{' cast' if cast else ''}, {dtype} {shape}"
                    samples = ratios(seconds[case][1:], seconds["whole"][1:])
                    label = f"{case}, {'verified' if verify else 'unverified'}: worst time over the whole"
                    found.setdefault((case, verify), []).append(Row(label, samples, at_most=1, note=note))
        path.unlink()
    return [*(max(rows, key=lambda row: row.median) for rows in found.values()), *_count_reads(directory)]


def _count_reads(directory: Path) -> list[Row]:
    shapes = [(4099, 1031), (1201, 257), (30_011, 67), (771,)] * 3
    arrays = {f"w{number}": np.ones(shape, np.float32) for number, shape in enumerate(shapes)}
    nbytes = sum(array.nbytes for array in arrays.values())

    def rows_of(rank: int, ranks: int) -> dict[str, slice]:
        return {
            name: slice(len(x) * rank // ranks, len(x) * (rank + 1) // ranks) for name, x in arrays.items()
        }

    def write(ticket: parts.Ticket, rank: int) -> parts.Part:
        cuts, infos = rows_of(rank, 2), [describe(*each) for each in arrays.items()]
        boxes = [select(array.shape, cuts[name])[0] for name, array in arrays.items()]
        return parts.write_part(ticket, rank, infos, [x[cuts[name]] for name, x in arrays.items()], boxes)

    def read(name: str, rank: int, ranks: int) -> int:
        before = bytes_read()
        restore.load(directory / name, slices=rows_of(rank, ranks)).result()
        return bytes_read() - before

    formats.write(directory / "m.safetensors", arrays)
    parts.save(str(directory / "step"), 2, lambda ticket: [write(ticket, 0), write(ticket, 1)])
    quarters = [read("m.safetensors", rank, 4) * 4 / nbytes for rank in range(4)]
    resharded = [sum(read("step", rank, 3) for rank in range(3)) / nbytes]
    return [
        Row(
            "a verified quarter of the rows of our safetensors: bytes read over its size",
            quarters,
            at_most=1.25,
        ),
        Row(
            "rows of 2 ranks as rows of 3, verified: bytes that all read over the step",
            resharded,
            at_most=1.25,
        ),
    ]


def _time(path: Path, **options: Any) -> float:
    started = time.perf_counter()
    result = restore.load(path, **options).result()
    seconds = time.perf_counter() - started
    del result
    return seconds

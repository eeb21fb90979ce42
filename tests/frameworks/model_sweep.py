"""Compares `from_pretrained`, `load` and `swap` with Transformers, bit for bit, over its model types."""

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing.connection
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers

import savedmodel
import savedmodel.torch
from tests.frameworks import small_models

WAYS = ("from_pretrained", "load", "swap")
_SECONDS_FOR_A_TYPE = 30  # of the processor's time
_LEAST_TYPES, _MOST_REFUSED = 300, 0.02
_LOSE_STORED_VALUES = ("chinese_clip", "zaya")  # in the library


def _by_library(model_class, path, dtype):
    torch.manual_seed(0)  # for weights that the library leaves out of its files
    return model_class.from_pretrained(path, dtype=dtype)


def _by_from_pretrained(model_class, directory, dtype):
    torch.manual_seed(0)
    return savedmodel.from_pretrained(directory / "new", dtype=dtype)


def _by_load(model_class, directory, dtype):
    with savedmodel.torch.empty_parameters():
        model = model_class._from_config(model_class.config_class.from_pretrained(directory / "new")).eval()
    savedmodel.torch.load(model, directory / "new", dtype=dtype).result()
    return model


def _by_swap(model_class, directory, dtype):
    model = _by_library(model_class, directory / "old", dtype)
    savedmodel.torch.swap(model, directory / "new").result()
    return model


def _state_of(model):
    """With the buffers that no checkpoint holds."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return {name: each.clone() for name, each in (buffers | model.state_dict()).items()}


def _outputs_of(model, inputs, dtype):
    for parameter in model.parameters():
        if parameter.data_ptr() % 64:  # as in a mapped file. The last bit of a product depends on this.
            parameter.data = parameter.data.clone()
    return small_models.outputs_of(model, inputs, dtype) if inputs else {}


def _differing(found, expected):
    def bits(tensor):
        return (
            tensor.dtype,
            tensor.shape,
            tensor.detach().flatten().clone().view(torch.uint8).numpy().tobytes(),
        )

    shared = [name for name in expected if name in found]
    return sorted(found.keys() ^ expected.keys()) + [x for x in shared if bits(found[x]) != bits(expected[x])]


def _described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _save_versions(model, directory):
    """The noise makes every bias, norm, padding row and running statistic differ from every other."""
    for version in ("old", "new"):
        for tensor in {id(x): x for x in model.state_dict(keep_vars=True).values()}.values():
            if tensor.is_floating_point():
                tensor.data += torch.randn_like(tensor) * 0.02
        model.save_pretrained(directory / version)


def _put_back_stored_values(reference, source):
    """The library resets padding rows, and a router's last bias, after loading. `load` and `swap` do not."""
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Embedding) and (row := module.padding_idx) is not None:
            module.weight.data[row] = source.get_submodule(name).weight.data[row]
        if hasattr(module, "balancing_biases"):
            module.balancing_biases[-1] = source.get_submodule(name).balancing_biases[-1]


def _expected(reference, inputs, dtype):
    state, outputs = _state_of(reference), {}
    with contextlib.suppress(Exception):  # the library cannot run every type in bfloat16
        outputs = _outputs_of(reference, inputs, dtype)
    return state, outputs


def check(model_type, ways=WAYS):
    """The verdict on each way and dtype: "exact", or a text that starts with "refused" or "differs"."""
    verdicts, has_outputs = {}, False
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        try:
            source, inputs = small_models.build(model_type)
            _save_versions(source, directory)
            references = {
                dtype: _by_library(type(source), directory / "new", dtype)
                for dtype in (torch.float32, torch.bfloat16)
            }
        except Exception as error:
            return {"type": model_type, "unbuilt": _described(error)}
        for dtype, reference in references.items():
            expected = dict.fromkeys(WAYS, _expected(reference, inputs, dtype))
            if model_type in _LOSE_STORED_VALUES:
                _put_back_stored_values(reference, source)
                expected["load"] = expected["swap"] = _expected(reference, inputs, dtype)
            for way in ways:
                state, outputs = expected[way]
                has_outputs |= bool(outputs)
                try:
                    model = globals()[f"_by_{way}"](type(source), directory, dtype)
                    names = _differing(_state_of(model), state)
                    names = names or _differing(_outputs_of(model, outputs and inputs, dtype), outputs)
                    verdict = f"differs in {len(names)}: {', '.join(names[:4])}" if names else "exact"
                except savedmodel.CheckpointError as error:
                    verdict = f"refused: {_described(error)}"
                except Exception as error:
                    verdict = f"differs: it raises {_described(error)}"
                verdicts[f"{way} {str(dtype).removeprefix('torch.')}"] = verdict
    return {"type": model_type, "has_outputs": has_outputs, "verdicts": verdicts}


def _faults(result, way=""):
    verdicts = result.get("verdicts", {})
    return {case: text for case, text in verdicts.items() if text != "exact" and case.startswith(way)}


def _work(path, cases, taken):
    """A fork takes cases until none is left, or one kills it."""
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(cases):
            return
        signal.setitimer(signal.ITIMER_PROF, _SECONDS_FOR_A_TYPE)
        started = time.process_time()
        result = check(*cases[number]) | {"seconds": round(time.process_time() - started, 2)}
        with path.open("a") as file:
            file.write(json.dumps(result) + "\n")
        for case, text in _faults(result).items():
            print(f"{result['type']}, {case}: {text}", flush=True)
        gc.collect()
        gc.freeze()  # this type's modules


def _run(path, cases, jobs):
    forks = multiprocessing.get_context("fork")
    taken, running = forks.Value("i", 0), []
    while running or taken.value < len(cases):
        while len(running) < jobs and taken.value < len(cases):
            running.append(forks.Process(target=_work, args=(path, cases, taken)))
            running[-1].start()
        multiprocessing.connection.wait([each.sentinel for each in running])
        running = [each for each in running if each.is_alive()]


def _read(path):
    """The latest verdict on each case of each type."""
    results = {}
    for result in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        earlier = results.get(result["type"], {}).get("verdicts", {})
        results[result["type"]] = result | {"verdicts": earlier | result.get("verdicts", {})}
    return results


def _summarize(results, wanted, ways, least_types):
    """Returns whether the targets are met."""
    built = [results[name] for name in wanted if name in results and "unbuilt" not in results[name]]
    lost = [name for name in wanted if name not in results]
    run = sum(each["has_outputs"] for each in built)
    print(f"{len(built)} of {len(wanted)} types were built, and {run} also run. Crashed or too slow: {lost}")
    is_met = len(built) >= least_types and not lost
    for way in ways:
        counts = collections.Counter(
            min((text[:7] for text in _faults(each, way).values()), default="exact") for each in built
        )
        print(f"{way}: {counts['exact']} exact, {counts['refused']} refused, {counts['differs']} differ")
        allowed = 0 if way == "from_pretrained" else _MOST_REFUSED * len(built)
        is_met &= not counts["differs"] and counts["refused"] <= allowed
    return is_met


def main():
    parser = argparse.ArgumentParser(prog="scripts/sweep-transformers", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path(".cache/sweep-transformers.jsonl"))
    parser.add_argument(
        "--resume", action="store_true", help="skip what the results have as exact or unbuilt"
    )
    arguments = parser.parse_args()
    wanted, path = arguments.types or small_models.model_types(), arguments.results
    if unknown := set(wanted) - set(small_models.model_types()):
        parser.error(f"unknown types: {', '.join(sorted(unknown))}")
    earlier = _read(path)
    if not arguments.resume:
        earlier = {name: result for name, result in earlier.items() if name not in wanted}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(result) + "\n" for result in earlier.values()))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    small_models.build("llama")  # which imports what every type needs, once for all the forks
    gc.freeze()
    cases = []
    for name in wanted:
        result = earlier.get(name, {})
        exact = [case.split()[0] for case, text in result.get("verdicts", {}).items() if text == "exact"]
        if "unbuilt" not in result and (ways := [way for way in arguments.ways if exact.count(way) < 2]):
            cases.append((name, ways))
    _run(path, cases, arguments.jobs)
    return 0 if _summarize(_read(path), wanted, arguments.ways, 1 if arguments.types else _LEAST_TYPES) else 1


if __name__ == "__main__":
    sys.exit(main())

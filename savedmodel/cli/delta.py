"""`savedmodel delta`, and how the other commands describe a delta."""

import contextlib
import json
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import typer

import formats
from formats import Checkpoint, storage
from formats.errors import (
    UnsupportedError,
    bulleted,
    printable,
    size_text,
)
from formats.interface import (
    ADAPTER_CONFIG,
    CONFIG,
    DELTA_SUFFIX,
    DeltaIndex,
    Feed,
    as_base,
    bases_of,
    huggingface,
    open_alone,
    retry_if_replaced,
    write_saved_model,
    write_stream,
)
from savedmodel.cli import inspect_model, output
from savedmodel.cli.options import OverwriteOption
from savedmodel.converting.choice import Choice
from savedmodel.converting.plan import Input, make_plan, read_arrays, with_progress

_ENCODINGS = {"unchanged": "unchanged", "rows": "by rows", "elements": "by elements", "whole": "whole"}
_INCIDENTAL = re.compile(r".*_version|.*name_or_path|use_cache|inference_mode")  # of a config's keys


def command(
    base_path: Annotated[str, typer.Argument(metavar="BASE", help="The earlier version, of any format.")],
    new_path: Annotated[str, typer.Argument(metavar="NEW", help="The later version, of any format.")],
    path: Annotated[
        str, typer.Argument(metavar="DEST", help="NAME.delta, or a directory if NEW is a SavedModel.")
    ],
    overwrite: OverwriteOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Store only how NEW differs from BASE. DEST then opens as NEW, for as long as BASE stays."""
    from restore.interface import Options

    started, destination = time.perf_counter(), storage.normalize(path)
    with contextlib.ExitStack() as cleanup:
        old, new = (cleanup.enter_context(formats.open(each)) for each in (base_path, new_path))
        entries = make_plan([Input(new)], Choice(), to_bundle=True).entries
        if quantized := [repr(each.name) for each in entries if each.result.quantization]:
            advice = "Save their real values first, with `savedmodel save --dtype float32`"
            raise UnsupportedError(
                f"a delta cannot hold quantized tensors. {advice}.{bulleted(quantized, most=5)}"
            )
        infos, base = [each.result for each in entries], as_base(old)
        stream = cleanup.enter_context(contextlib.closing(read_arrays(entries, Choice(), Options())))
        show = cleanup.enter_context(output.progress_bar("comparing", sum(each.nbytes for each in infos)))
        arrays = with_progress(entries, stream, show)
        if inspect_model.is_saved_model(new_path) and not destination.endswith(DELTA_SUFFIX):
            files = _read_graph_and_assets(new_path)
            write_saved_model(destination, Feed.of(infos, arrays), files, overwrite=overwrite, base=base)
        else:
            metadata = {**new.index.metadata, **_config_records(new, destination)}
            write_stream(path, infos, arrays, overwrite=overwrite, metadata=metadata, base=base)
    with open_alone(destination) as written:
        assert isinstance(written.index, DeltaIndex)
        report = _describe_link(written.index)
    seconds = time.perf_counter() - started
    if as_json:
        return output.print_json({"path": destination, "seconds": seconds, "delta": report})
    print(f"Saved {printable(destination)} in {seconds:.3f} s.")
    print_description(report)


def _config_records(new: Checkpoint, destination: str) -> dict[str, str]:
    """NEW's configs, as metadata. An export copies those beside the delta, so they must agree."""
    from restore.interface import configs

    names, records = [ADAPTER_CONFIG, huggingface.GENERATION_CONFIG], {}
    # Beside other weights, a file of that name may be anything.
    if huggingface.MODEL_WEIGHTS.fullmatch(storage.split(new.path)[1]) or CONFIG in new.index.metadata:
        names.append(CONFIG)
    for name in names:
        if (config := configs.read(new, name, verify=True)) is None:
            continue
        records[name] = json.dumps(config)
        beside = configs.read_beside(destination, name, verify=True)
        if beside and (keys := _differing_keys(config, beside)):
            raise UnsupportedError(
                f"the {name} in this directory would pass for the delta's, but NEW's differs in these "
                f"settings. Write the delta to another directory.{bulleted(keys, most=5)}",
                path=destination,
            )
    return records


def _differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    def setting(config: Mapping[str, Any], key: str) -> Any:
        value = config.get(key)  # PEFT writes a set of modules in any order
        return sorted(map(str, value)) if key.endswith("_modules") and isinstance(value, list) else value

    keys = (key for key in sorted({*first, *second}) if not _INCIDENTAL.fullmatch(key))
    return [key for key in keys if setting(first, key) != setting(second, key)]


def _read_graph_and_assets(model: str) -> Mapping[str, bytes]:
    from savedmodel.loading import files

    return retry_if_replaced(model, lambda: files.read_files(files.list_model(model)) or None)


def describe(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """None unless it is a delta."""
    if not isinstance(checkpoint.index, DeltaIndex):
        return None
    return _describe_link(checkpoint.index) | {"chain": [each.path for each in bases_of(checkpoint)]}


def _describe_link(index: DeltaIndex) -> dict[str, Any]:
    delta = index.delta
    encodings = Counter(entry.encoding for entry in delta.entries.values())
    return {
        "base": delta.base_path,
        "bytes": delta.file.size,
        "whole_bytes": sum(entry.nbytes for entry in delta.entries.values()),
        "tensors": {encoding: encodings[encoding] for encoding in _ENCODINGS},
    }


def print_description(report: dict[str, Any]) -> None:
    stored, whole, chain = report["bytes"], report["whole_bytes"], report.get("chain", ())
    ending = f", in a chain of {len(chain)} deltas from {printable(chain[-1])}" if len(chain) > 1 else ""
    print(f"base: {printable(report['base'])}{ending}")
    print(
        f"the delta takes {size_text(stored)}, {stored / max(1, whole):.2%} of the whole, "
        f"and saves {size_text(max(0, whole - stored))}"
    )
    counts = [f"{count:,} {_ENCODINGS[encoding]}" for encoding, count in report["tensors"].items() if count]
    print(f"tensors: {', '.join(counts) or 'none'}")

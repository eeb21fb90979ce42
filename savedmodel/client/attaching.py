"""From the server's list of a version's tensors to futures over them."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from formats.dtypes import BY_NAME, OBJECT, Array
from formats.errors import located
from formats.interface import boxes
from restore import TensorFuture, Tensors
from restore.interface import Report, Spec, derive, lending, renaming
from savedmodel.client.channels import Address, Channel, Scope
from savedmodel.client.fetching import Fetcher, PendingFetch
from savedmodel.client.memory import SharedMemory


class ServedTensors(Tensors):
    """The tensors of one version. A SavedModel's are keyed by variable; its checkpoint keys work too."""

    def __init__(
        self,
        values: Mapping[str, TensorFuture | Array],
        fetcher: Fetcher,
        version: int,
        aliases: Mapping[str, str],
    ) -> None:
        super().__init__(values, fetcher.cancel)
        self._fetcher = fetcher
        self.version = version
        self._aliases = aliases

    def __getitem__(self, name: str) -> TensorFuture:
        return super().__getitem__(self._aliases.get(name, name))

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self._aliases.get(name, name))

    def converted(self, convert: Callable[[Array], Any]) -> "ServedTensors":
        """The same futures, giving what `convert` makes of a writable view of each array."""
        private = lending.Borrower()

        def compute(array: Array) -> Any:
            return convert(private.writable(array, self.lender))

        futures = {}
        for name, source in self.items():
            futures[name] = future = TensorFuture(name, source.spec)
            if source.has_result():
                future.set_result(compute(source.result()))
            else:
                derive(future, [source], compute)
        return ServedTensors(futures, self._fetcher, self.version, self._aliases)


class Attachment:
    """The server's answer to `attach`. The server keeps the version until this and its arrays are gone."""

    def __init__(self, address: Address, channel: Channel) -> None:
        self._address, self._channel = address, channel
        header, manifest = channel.read()
        self._unready: set[int] = set(header["unready"])
        self._manifest = json.loads(manifest)
        self._slots: dict[str, int] = {name: slot for slot, name in enumerate(self._manifest["names"])}
        self.path: str = self._manifest["path"]
        self.tags: list[str] | None = header["tags"]  # of the meta graph that the server loaded
        self.files = {name: channel.read()[1] for name in header["files"]}
        self._regions = [
            SharedMemory.of(channel, region, is_filled=not self._unready)
            for region in range(len(channel.descriptors))
        ]
        channel.outlive_scope()

    def tensors(
        self, scope: Scope, names: Iterable[str] | None, slices: Mapping[str, Any], *, lazy: bool
    ) -> ServedTensors:
        """What is pending is fetched within `scope`."""
        report = Report(self.path, self._slots)
        chosen = [names] if isinstance(names, str) else names
        slots = self._slots.values() if chosen is None else dict.fromkeys(self._find(chosen, report))
        indices = dict(zip(self._find(slices, report), slices.values(), strict=False))
        unused = [self._manifest["names"][slot] for slot in sorted(indices.keys() - slots)]
        report.add_lines(renaming.unused_key("slices", name, ()) for name in unused)
        report.raise_for_request()
        fetcher = Fetcher(self._address, scope, self._manifest["load"], self._channel, bool(self._unready))
        values: dict[str, TensorFuture | Array] = {}
        for slot in slots:
            wanted = self._wanted(slot, indices.get(slot))
            is_ready = wanted.mapped is not None and slot not in self._unready
            values[wanted.name] = wanted.mapped if is_ready else fetcher.add(wanted)  # type: ignore[assignment]
        fetcher.start(lazy=lazy)
        tensors = ServedTensors(values, fetcher, self._manifest["version"], self._manifest["aliases"])
        tensors.lender = lending.Lender()
        return tensors

    @property
    def lacks_only_strings(self) -> bool:
        return bool(self._regions) and not self._unready

    def _find(self, names: Iterable[str], report: Report) -> list[int]:
        known = [self._manifest["aliases"].get(name, name) for name in names]
        report.missing += [name for name in known if name not in self._slots]
        return [self._slots[name] for name in known if name in self._slots]

    def _wanted(self, slot: int, index: Any) -> PendingFetch:
        name = self._manifest["names"][slot]
        dtype_name, sizes, nbytes, offset = self._manifest["tensors"][slot]
        dtype, shape = BY_NAME[dtype_name].dtype, tuple(sizes)
        mapped: Array | None = None
        if self._regions and dtype != OBJECT:
            mapped = np.ndarray(shape, dtype, self._regions[self._manifest["regions"][slot]], offset)
        if index is None:
            return PendingFetch(slot, name, Spec(dtype, shape, nbytes), None, mapped)
        with located(self.path, name):
            box, shape = boxes.select(shape, index)
        if mapped is not None:
            mapped = mapped[boxes.as_slices(box)].reshape(shape)
        nbytes = nbytes * math.prod(shape) // max(1, math.prod(sizes))
        return PendingFetch(slot, name, Spec(dtype, shape, nbytes), box, mapped)

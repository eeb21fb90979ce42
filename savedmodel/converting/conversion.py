"""A conversion keeps the model, or refuses before it writes anything."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from formats import storage
from formats.dtypes import Array
from formats.interface import format_by_suffix
from savedmodel.converting import hdf5, huggingface, losses
from savedmodel.converting.choice import Choice
from savedmodel.converting.destination import SaveTarget
from savedmodel.converting.plan import Input, make_plan, read_arrays, with_progress

if TYPE_CHECKING:
    from restore.interface import Options


class Conversion:
    """Making one plans and checks it. `force` allows a result that is no longer the same model."""

    def __init__(
        self,
        inputs: Sequence[Input],
        destination: SaveTarget,
        choice: Choice,
        *,
        force: bool = False,
        verify: bool = True,
    ) -> None:
        format, path = destination.chosen_format, storage.normalize(destination.path)
        plan = make_plan(inputs, choice, to_bundle=format == "bundle")
        self.entries = entries = plan.entries
        self._destination, self._choice = destination, choice
        losses.check_blocks(entries)
        if not force:
            losses.check_scales_are_kept(plan)
            losses.check_cast(plan, choice)
        metadata = {key: value for each in inputs for key, value in each.checkpoint.index.metadata.items()}
        self._extras: dict[str, Any] = {}
        if format == "huggingface":
            metadata.pop("format", None)  # the source's may be one that accelerate refuses
            files = huggingface.read_companions(inputs, entries, choice.dtype, verify=verify)
            self._extras["companions"] = files
            if not force:
                huggingface.check_loadable(entries, files, path)
                huggingface.check_names_are_kept(inputs, entries, destination)
        elif format == "hdf5":
            self._extras["attributes"] = attributes = hdf5.carry_attributes(inputs, entries, choice)
            if not force:
                hdf5.check_loadable(entries, attributes, path)
        self._extras["metadata"] = metadata | destination.metadata

        named = format_by_suffix(path)
        if named and format not in (named.name, "bundle", "huggingface"):
            _warn(f"the name {path} suggests the format {named.name}, but {format} is written.")
        if format == "huggingface" and destination.metadata.get("format", "pt") != "pt":
            _warn("accelerate loads only safetensors whose metadata has format=pt.")
        if plan.drops_object_graph:
            _warn("dropping the object graph, which only a bundle with the same keys can keep.")
        if not entries:
            _warn("the source has no tensors, so the result is empty.")

    def run(self, options: "Options", show_progress: Callable[[int], None] = lambda _: None) -> str:
        """Write it, whole or not at all. Returns the path that opens it."""
        infos, cleanup = [each.result for each in self.entries], contextlib.ExitStack()

        def read(rows: Iterable[int]) -> Iterator[Array]:
            cleanup.close()  # any earlier pass
            entries = [self.entries[row] for row in rows]
            arrays = cleanup.enter_context(contextlib.closing(read_arrays(entries, self._choice, options)))
            return with_progress(entries, arrays, show_progress)

        with cleanup:
            return self._destination.write(infos, read, **self._extras)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)

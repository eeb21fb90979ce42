"""`VerifiedReader`."""

import io
import os
import pickle
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType

from formats.codecs.pytorch.distributed import DistributedIndex
from formats.devices.pytorch import torch_dtype
from formats.errors import CheckpointNotFoundError, UnsupportedError
from formats.interface import box_at
from formats.storage import PathLike
from restore.frameworks import to_torch
from restore.interface import Catalogue, Leaf, Options, Policy, match, open_catalogue, plan


class VerifiedReader(dcp.StorageReader):  # type: ignore[misc]
    """For `dcp.load`, in place of its `FileSystemReader`. It checks each CRC, and runs no code from a file.

    A rank changes nothing until all that it reads has passed.
    """

    def __init__(self, path: PathLike) -> None:
        self.checkpoint_id = os.fsdecode(path)
        self._options, self._rank = Options(writable=True), 0
        self._catalogue: Catalogue

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return True

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self.checkpoint_id = os.fsdecode(checkpoint_id or self.checkpoint_id)

    def read_metadata(self) -> Any:
        """Each tensor is described as one chunk, so that DCP asks for a box and leaves the rest to us."""
        self._catalogue = catalogue = open_catalogue(self.checkpoint_id, self._options, by_key=True)
        index = catalogue.index
        if not isinstance(index, DistributedIndex):
            catalogue.__exit__()
            problem = f"it is a {index.format} checkpoint, and no DCP directory. Use savedmodel.torch.load."
            raise CheckpointNotFoundError(problem, path=index.path)
        entries = {name: dcp.BytesStorageMetadata() for name in index.values}
        for name, (type_name, shape) in index.declared.items():
            is_read = not catalogue[name].type.is_object  # reading any other gives the reason
            properties = TensorProperties(torch_dtype(type_name) if is_read else torch.float32)
            whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
            entries[name] = dcp.TensorStorageMetadata(properties, whole.sizes, [whole])
        return dcp.Metadata(entries)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def read_data(self, load_plan: Any, planner: Any) -> Any:
        tensors = {str(n): x for n, x in enumerate(load_plan.items) if x.type != LoadItemType.BYTE_IO}
        with self._catalogue as catalogue:
            index = catalogue.index
            if self._rank and isinstance(index, DistributedIndex) and index.is_first_rank_alone:
                problem = f"each rank saved its own files, and those of rank {self._rank} are missing."
                raise CheckpointNotFoundError(problem, path=index.path)
            values = [(x, self._read_value(x)) for x in load_plan.items if x.type == LoadItemType.BYTE_IO]
            results = {}
            if tensors:
                found = match(catalogue, [_leaf(*each) for each in tensors.items()], Policy(allow_extra=True))
                results = plan(found, self._options).start().result()
        for item, value in values:
            planner.load_bytes(item, value)
        for name, item in tensors.items():
            target = planner.resolve_tensor(item).detach()
            target.copy_(to_torch(results[name]))
            planner.commit_tensor(item, target)
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _read_value(self, item: Any) -> io.BytesIO:
        """DCP's planner unpickles whatever it gets, so it gets what `weights_only` has let through."""
        index, name, safe = self._catalogue.index, item.storage_index.fqn, io.BytesIO()
        assert isinstance(index, DistributedIndex)
        try:
            torch.save(torch.load(io.BytesIO(index.read_value(name, self._rank)), weights_only=True), safe)
        except pickle.UnpicklingError as error:
            raise UnsupportedError(
                "loading this value would run code. If you trust its classes, list them with "
                "torch.serialization.add_safe_globals.",
                path=index.path,
                tensor=name,
            ) from error
        safe.seek(0)
        return safe


def _leaf(name: str, item: Any) -> Leaf:
    box = box_at(tuple(item.storage_offsets), tuple(item.lengths))
    return Leaf([name], boxes=[box], made_from=[item.storage_index.fqn], if_missing="refuse")

"""A version's tensors in shared memory. A delta shares the regions that hold what it leaves unchanged."""

import gc
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from formats.dtypes import OBJECT, Array
from restore.interface import Request
from savedmodel.service.inference.image import SharedTensor
from savedmodel.service.versions.shared_memory import SharedRegion, lay_out

# A sealed region is freed only as a whole. So a large tensor has one to itself, and goes when it is replaced.
_LEAST_SHARE_FOR_OWN_REGION = 1 / 16
_SMALL_BYTES = 1 << 20
_MOST_INHERITED_REGIONS = 32


class _Place(NamedTuple):
    region: SharedRegion
    offset: int


class Weights:
    """Making one plans the memory and joins the regions that it inherits. `allocate` takes the rest."""

    def __init__(self, request: Request, live: "Weights | None", kept: Mapping[str, Array]) -> None:
        """`kept` has the arrays of `live` that are this version's too."""
        self._recipes = {
            name: recipe
            for name, recipe in zip(request.names, request.recipes, strict=True)
            if recipe.dtype != OBJECT
        }
        self._string_bytes = sum(each.result_bytes for each in request.recipes if each.dtype == OBJECT)
        self._places = live._worth_sharing(kept) if live else {}
        self._copied = {
            name: kept[name] for name in self._recipes if name in kept and name not in self._places
        }
        self._regions = list(dict.fromkeys(place.region for place in self._places.values()))
        self._unallocated = _group(
            {name: recipe.result_bytes for name, recipe in self._recipes.items() if name not in self._places}
        )
        for region in self._regions:
            region.join(self)

    def _worth_sharing(self, kept: Mapping[str, Array]) -> dict[str, _Place]:
        """A region that is mostly outdated is let go, and what is left of it is copied."""
        places = {name: self._places[name] for name in kept if name in self._places}
        used = Counter[SharedRegion]()
        for name, place in places.items():
            used[place.region] += kept[name].nbytes
        shared = {
            region
            for region, nbytes in used.most_common(_MOST_INHERITED_REGIONS)
            if region.nbytes - nbytes <= max(nbytes, _SMALL_BYTES)
        }
        return {name: place for name, place in places.items() if place.region in shared}

    @property
    def nbytes(self) -> int:
        """A shared region counts for the oldest version that has it."""
        planned = sum(lay_out(group.values())[1] for group in self._unallocated)
        return self._string_bytes + planned + sum(x.nbytes for x in self._regions if x.oldest_user is self)

    @property
    def descriptors(self) -> list[int]:
        """By region number. Empty on a system with no memory to share."""
        return [each.descriptor for each in self._regions if each.descriptor is not None]

    def allocate(self, label: str) -> dict[str, Array]:
        """Every tensor but the strings. Those that are kept have their values already."""
        for group in self._unallocated or ([] if self._regions else [{}]):
            offsets, total = lay_out(group.values())
            self._regions.append(region := SharedRegion(label, total))
            region.join(self)
            self._places |= {
                name: _Place(region, offset) for name, offset in zip(group, offsets, strict=True)
            }
        arrays = {
            name: region.view(offset, self._recipes[name].dtype, self._recipes[name].shape)
            for name, (region, offset) in self._places.items()
        }
        for name, array in self._copied.items():
            arrays[name][...] = array
        self._unallocated, self._copied = [], {}
        return arrays

    def placed(self) -> dict[str, SharedTensor]:
        numbers = {region: number for number, region in enumerate(self._regions)}
        return {
            name: SharedTensor(numbers[region], offset, self._recipes[name].dtype, self._recipes[name].shape)
            for name, (region, offset) in self._places.items()
        }

    def close(self) -> None:
        unused = [region for region in self._regions if region.leave(self)]
        self._regions, self._places, self._copied = [], {}, {}
        if sum(not region.unmap() for region in unused):
            gc.collect()  # an exception's frames, say, keep an array in a cycle
        for region in unused:
            region.close()


def _group(sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """The tensors of each new region."""
    least = max(_SMALL_BYTES, sum(sizes.values()) * _LEAST_SHARE_FOR_OWN_REGION)
    small = {name: size for name, size in sizes.items() if size < least}
    return [*([small] if small else []), *({name: size} for name, size in sizes.items() if size >= least)]

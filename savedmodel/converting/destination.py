"""Where a conversion's result goes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from formats import TensorInfo, storage
from formats.interface import (
    CHECKSUMS_KEY,
    INDEX_SUFFIX,
    SHARDED_FORMATS,
    Reading,
    choose_format,
    write_stream,
)

_FORMATS_WITH_METADATA = ("safetensors", "huggingface", "hdf5")


@dataclass(frozen=True)
class SaveTarget:
    path: str
    format: str | None = None
    overwrite: bool = False
    metadata: dict[str, str] = field(default_factory=dict)
    max_shard_bytes: int | None = None
    step: int | None = None
    keep: int | None = None

    def __post_init__(self) -> None:
        if self.keep is not None and self.step is None:
            raise ValueError("keep= needs step=.")
        if self.step is not None and self.step >= 1 << 63:
            raise ValueError("step= must fit in a signed 64-bit integer.")
        if self.max_shard_bytes == 0:
            raise ValueError("max_shard_bytes= must be positive.")
        if CHECKSUMS_KEY in self.metadata:
            raise ValueError(f"the metadata entry {CHECKSUMS_KEY} is reserved.")
        for option, is_given, formats in (
            ("step=", self.step is not None, ("bundle",)),
            ("max_shard_bytes=", self.max_shard_bytes is not None, SHARDED_FORMATS),
            ("metadata=", bool(self.metadata), _FORMATS_WITH_METADATA),
        ):
            if is_given and self.chosen_format not in formats:
                raise ValueError(f"{option} is for {' or '.join(formats)}, not for {self.chosen_format}.")

    @property
    def chosen_format(self) -> str:
        return choose_format(storage.normalize(self.path), self.format)

    def write(self, infos: Sequence[TensorInfo], read: Reading, **extras: Any) -> str:
        """`extras` are further options of `write_stream`. Returns the path that opens what was written."""
        from formats.interface import StepDirectory

        options: dict[str, Any] = {"overwrite": self.overwrite, "max_shard_bytes": self.max_shard_bytes}
        rows = range(len(infos))
        if self.step is not None:
            return StepDirectory(self.path, keep=self.keep).save(self.step, infos, read(rows), **options)
        # A writer that may read twice needs no temporary file for a bucket.
        arrays = read if storage.is_url(storage.normalize(self.path)) else read(rows)
        write_stream(self.path, infos, arrays, format=self.format, **options, **extras)
        return self.path.removesuffix(INDEX_SUFFIX) if self.chosen_format == "bundle" else self.path

"""Declares the C extension, which setup.cfg cannot. Without a compiler it is left out."""

from glob import glob

from setuptools import Extension, setup


def find(pattern: str) -> list[str]:
    folders = ("formats/native", "restore/engine", "savedmodel/ops")
    return sorted(path for folder in folders for path in glob(f"{folder}/{pattern}"))


native = Extension(
    "formats.native._native",
    find("*.c"),
    depends=find("*.h"),
    include_dirs=["formats/native"],
    define_macros=[("HAS_WORKERS", None)] if find("workers.c") else [],
    # Without -fno-trapping-math, which changes no result, loops that compare floats are not vectorized.
    extra_compile_args=["-O3", "-pthread", "-fvisibility=hidden", "-fno-trapping-math"],
    extra_link_args=["-pthread"],
    optional=True,
)
setup(ext_modules=[native])

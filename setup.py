"""Declares the C extension, which setup.cfg cannot. Without a compiler it is left out."""

from glob import glob

from setuptools import Extension, setup


def find(pattern: str) -> list[str]:
    return sorted(glob(f"formats/native/{pattern}") + glob(f"restore/engine/{pattern}"))


native = Extension(
    "formats.native._native",
    find("*.c"),
    depends=find("*.h"),
    include_dirs=["formats/native"],
    define_macros=[("HAS_WORKERS", None)] if find("workers.c") else [],
    extra_compile_args=["-O3", "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    optional=True,
)
setup(ext_modules=[native])

"""Declares the C modules, which setup.cfg cannot. Without a compiler they are left out."""

from glob import glob

from setuptools import Extension, setup

CORE = "formats/native"


def extension(name: str) -> Extension:
    """A module built from the C files of its own folder."""
    folder = name.rpartition(".")[0].replace(".", "/")
    return Extension(
        name,
        sorted(glob(f"{folder}/*.c")),
        depends=sorted({*glob(f"{folder}/*.h"), *glob(f"{CORE}/*.h")}),
        include_dirs=[CORE],
        # Without -fno-trapping-math, which changes no result, loops that compare floats are not vectorized.
        extra_compile_args=["-O3", "-pthread", "-fvisibility=hidden", "-fno-trapping-math"],
        extra_link_args=["-pthread"],
        optional=True,
    )


MODULES = ["formats.native._native", "restore.engine._workers", "savedmodel.ops._kernels"]
setup(ext_modules=[extension(name) for name in MODULES])

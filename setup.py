"""Declares the optional compiled kernels, which setup.cfg cannot. Without a compiler they are left out."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(path.replace("/", "."), [f"{path}.c"], extra_compile_args=["-O3"], optional=True)
        for path in ("formats/_crc32c", "formats/_native", "restore/_native")
    ]
)

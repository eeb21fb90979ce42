"""Each set of kernels behind one interface: in the extension, or in driver.c on an emulated CPU."""

import contextlib
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from formats.native import native

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "formats" / "native"
PORTABLE = [SOURCES / "dispatch.c", SOURCES / "crc.c", SOURCES / "plain.c", HERE / "driver.c"]

_SSE42 = {"sse4_2", "pclmulqdq"}
_AVX2 = {*_SSE42, "avx2", "f16c"}
# What each needs, in the words of /proc/cpuinfo. The fastest come first.
NEEDS = {
    "AVX-512": {*_AVX2, "vpclmulqdq", "avx512f", "avx512bw"},
    "AVX2+VPCLMULQDQ": {*_AVX2, "vpclmulqdq"},
    "AVX2": _AVX2,
    "SSE4.2": _SSE42,
    "ARMv8": {"crc32", "pmull"},
    "plain C": set(),
}
_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
RUNNABLE = [name for name, needs in NEEDS.items() if needs <= _FLAGS]


class Driver:
    """The extension's kernel functions, run by driver.c on buffers with the same misalignment."""

    def __init__(self, process):
        self._process = process
        self.name = process.stdout.readline().decode().strip()

    def _call(self, function, kind, data, out=b"", previous=0):
        data, out = np.frombuffer(data, np.uint8), np.frombuffer(out, np.uint8)
        numbers = kind, previous, data.ctypes.data % 64, len(data), out.ctypes.data % 64, len(out)
        self._process.stdin.write(f"{function} {' '.join(map(str, numbers))}\n".encode() + data.tobytes())
        self._process.stdin.flush()
        first, second = map(int, self._process.stdout.readline().split())
        if len(out):
            assert self._process.stdout.readinto(out) == len(out)
        return first, second

    def checksum_update(self, algorithm, data, previous):
        return self._call("update", algorithm, data, previous=previous)[0]

    def checksum_copy(self, algorithm, out, data, previous):
        return self._call("copy", algorithm, data, out, previous)[0]

    def cast_elements(self, cast, out, values):
        return self._call("cast", cast, values, out)[0]

    def count_non_finite(self, float_type, values):
        return self._call("count", float_type, values)


@contextlib.contextmanager
def driver(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Driver(process)
    assert process.returncode == 0


def require(*programs):
    if platform.machine() != "x86_64" or not all(map(shutil.which, programs)):
        pytest.skip(f"needs x86-64 with {' and '.join(programs)}: run scripts/install-system-packages")


def build(compiler, output, *arguments):
    subprocess.run([compiler, "-Wall", "-Werror", f"-I{SOURCES}", "-o", output, *arguments], check=True)
    return output


@contextlib.contextmanager
def in_the_extension(name):
    if native is None:
        pytest.skip("built without a compiler")
    before = native.kernels_in_use()
    assert native.use_kernels(name), "the CPU has these instructions, so the self-check failed"
    assert native.kernels_in_use() == name
    yield native
    native.use_kernels(before)


def armv8_under_qemu(directory):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    sources = *PORTABLE, SOURCES / "armv8.c"
    return driver(
        "qemu-aarch64", build("aarch64-linux-gnu-gcc", directory / "driver", "-O3", "-static", *sources)
    )


def avx512_under_simde(directory):
    require("gcc")
    if "AVX2" not in RUNNABLE or not Path("/usr/include/simde").exists():
        pytest.skip("needs AVX2 and SIMDe: run scripts/install-system-packages")
    emulation = "-O1", "-mavx2", "-mf16c", "-Wno-psabi", f"-I{HERE / 'emulated_avx512'}"
    avx512 = build("gcc", directory / "avx512.o", *emulation, "-c", SOURCES / "avx512.c")
    sources = *PORTABLE, SOURCES / "avx2.c", SOURCES / "sse42.c", avx512
    return driver(build("gcc", directory / "driver", "-O1", "-D__builtin_cpu_supports(name)=1", *sources))

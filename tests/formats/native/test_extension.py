"""Which kernels are chosen, and what the extension does with bad arguments."""

import os
import subprocess
import sys

import pytest

from formats.native import native
from tests.formats.native import builds

pytestmark = pytest.mark.skipif(native is None, reason="built without a compiler")
X86 = [*builds.PORTABLE, *(builds.SOURCES / f"{name}.c" for name in ("avx512", "avx2", "sse42"))]


@pytest.mark.parametrize(
    ("setting", "expected"), [("1", f"native workers, {builds.RUNNABLE[0]} kernels"), ("0", "Python runner")]
)
def test_a_new_process_says_what_it_uses(setting, expected):
    command = [sys.executable, "-c", "from restore.engine import native; print(native.describe_runner())"]
    assert (
        subprocess.check_output(command, env=os.environ | {"SAVEDMODEL_NATIVE": setting}, text=True).strip()
        == expected
    )


def test_kernels_that_the_cpu_lacks_are_refused():
    before = native.kernels_in_use()
    for name in {*builds.NEEDS, "MMX"} - {*builds.RUNNABLE}:
        assert not native.use_kernels(name)
    assert native.kernels_in_use() == before


@pytest.fixture(scope="module")
def x86_objects(tmp_path_factory):
    builds.require("gcc", "qemu-x86_64")
    directory = tmp_path_factory.mktemp("objects")
    return [builds.build("gcc", directory / f"{source.stem}.o", "-O3", "-c", source) for source in X86]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("Nehalem", "plain C"), ("Westmere", "SSE4.2"), ("IvyBridge", "SSE4.2"), ("Haswell", "AVX2")],
)
def test_an_older_cpu_gets_the_best_that_it_can_run(x86_objects, tmp_path, cpu, expected):
    program = builds.build("gcc", tmp_path / "driver", *x86_objects)
    with builds.driver("qemu-x86_64", "-cpu", cpu, program) as driver:
        assert driver.name == expected


@pytest.mark.heavy
@pytest.mark.parametrize("kernel", ["update", "copy", "cast"])
def test_kernels_with_wrong_results_are_passed_over(x86_objects, tmp_path, kernel):
    (tmp_path / "faulty.c").write_text(f"long __wrap_sse42_{kernel}(void) {{ return 0; }}")
    faulty = tmp_path / "faulty.c", f"-Wl,--wrap=sse42_{kernel}"
    program = builds.build("gcc", tmp_path / "driver", *x86_objects, *faulty)
    with builds.driver("qemu-x86_64", "-cpu", "Westmere", program) as driver:
        assert driver.name == "plain C"


@pytest.mark.parametrize(
    ("function", "arguments", "problem"),
    [
        ("checksum_update", (3, b"data"), "no such checksum"),
        ("checksum_combine", (-1, 0, 0, 1), "no such checksum"),
        ("checksum_copy", (1, bytearray(3), bytes(4), 0), "differ in length"),
        ("cast_elements", (7, bytearray(4), bytes(2)), "no such cast"),
        ("cast_elements", (1, bytearray(2), bytes(8)), "differ in length"),
        ("cast_elements", (5, bytearray(4), bytes(3)), "differ in length"),
        ("count_non_finite", (5, bytes(8)), "no such float type"),
        ("count_non_finite", (4, bytes(12)), "ends within a value"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, problem):
    with pytest.raises(ValueError, match=problem):
        getattr(native, function)(*arguments)

"""Fork, exit and imports, each in an interpreter of its own."""

import subprocess
import sys
import textwrap

import pytest

import formats
import restore
from formats.native import native

_PRELUDE = """
import os, sys, threading, traceback
import numpy as np
import formats, restore
from formats.storage.local import LocalFile

formats.write("model", {name: np.full(200_000, ord(name)) for name in "ab"})
parent, stuck, gate, read_into = os.getpid(), threading.Event(), threading.Event(), LocalFile.read_into

def stop_in_b(file, buffer, offset):
    if ".data-" in file.path and offset >= 1_600_000 and os.getpid() == parent:
        stuck.set()
        gate.wait()
    read_into(file, buffer, offset)

LocalFile.read_into = stop_in_b

def in_child(check):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    try:
        check()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
"""


def run(code, directory, prelude=_PRELUDE):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_a_forked_child_keeps_ready_tensors_and_reads_pending_ones_again(tmp_path):
    code = """
        registry, b = restore.Registry(), restore.VarHandle("", "b", "int64", [200_000])
        a = restore.load("model", names=["a"], writable=True)["a"].result()
        restore.start_restore("model", ["b"], var_handles=[b], registry=registry)
        registry.assign_add(b, 1)
        stuck.wait()

        def check():
            assert (a == 97).all() and (registry.read(b).result(60) == 99).all()
            assert len(restore.load("model").result(60)) == 2
            a[:] = 0

        in_child(check)
        gate.set()
        print(a.sum(), registry.read(b).result().sum())
    """
    assert run(code, tmp_path) == f"{97 * 200_000} {99 * 200_000}"


def test_swaps_and_targets_fail_clearly_in_a_forked_child(tmp_path):
    code = """
        registry, b = restore.Registry(), restore.VarHandle("", "b", "int64", [200_000])
        registry.assign(b, np.zeros(200_000, "int64"))
        swap = restore.start_restore("model", ["b"], var_handles=[b], registry=registry, if_exists="swap")
        filling = restore.load("model", into={"b": np.zeros(200_000, "int64")})
        stuck.wait()

        def check():
            assert "forked child" in str(swap.exception(60)) and "into=" in str(filling.exception(60))
            filling.cancel()
            assert not registry.read(b).result().any()

        in_child(check)
        gate.set()
        print(swap.exception(), filling.exception())
    """
    assert run(code, tmp_path) == "None None"


def test_an_unfinished_restore_never_delays_an_exit(tmp_path):
    code = """
        tensors = restore.load("model")
        tensors["a"].add_done_callback(lambda _: gate.wait())
        stuck.wait()
        busy = [restore.load("model", names=["a"], dtype={"a": "float16"}) for _ in range(50)]
        print("leaving")
    """
    assert run(code, tmp_path) == "leaving"


def test_importing_starts_no_thread_and_loads_nothing_heavy(tmp_path):
    code = """
        import sys, threading, restore
        heavy = {"h5py", "typer", "rich", "aiohttp", "obstore", "ray", "tensorflow", "savedmodel"}
        print(heavy & set(sys.modules), threading.active_count())
    """
    assert run(code, tmp_path, prelude="") == "set() 1"


@pytest.mark.parametrize("name", ["model", "model.npz", "model.h5", "model.safetensors"])
def test_ml_dtypes_is_imported_only_for_a_tensor_that_needs_it(tmp_path, name):
    formats.write(tmp_path / name, {"w": restore.cast([1.5], "bfloat16")})
    formats.write(tmp_path / f"plain-{name}", {"w": [1.5]})
    code = f"""
        import sys, restore
        restore.load("plain-{name}", dtype="float16").result()
        print("ml_dtypes" in sys.modules, restore.load("{name}")["w"].result().dtype)
    """
    assert run(code, tmp_path, prelude="") == "False bfloat16"


def test_protobuf_is_not_imported_for_safetensors(tmp_path):
    formats.write(tmp_path / "model.safetensors", {"w": [1.5]})
    code = """
        import sys, restore
        restore.load("model.safetensors").result()
        print("google.protobuf" in sys.modules)
    """
    assert run(code, tmp_path, prelude="") == "False"


@pytest.mark.parametrize("module", ["formats.codecs.hdf5.library", "formats.codecs.hdf5.reader"])
def test_a_fork_during_a_first_import_leaves_a_child_that_works(tmp_path, module):
    formats.write(tmp_path / "model.h5", {"w": [1.5]})
    code = f"""
        inside, forking = threading.Event(), threading.Event()

        class Gate:
            def find_spec(self, name, path, target=None):
                if name == {module!r} and not inside.is_set():
                    inside.set()
                    _imp.release_lock()  # which a finder holds, and a module's own code does not
                    forking.wait()
                    _imp.acquire_lock()

        def check():
            signal.alarm(30)
            assert restore.load("model.h5")["w"].result() == [1.5]

        import _imp, signal
        sys.meta_path.insert(0, Gate())
        os.register_at_fork(before=forking.set)
        loading = threading.Thread(target=lambda: restore.load("model.h5").result())
        loading.start()
        inside.wait()
        in_child(check)
        loading.join()
        print("both work")
    """
    assert run(code, tmp_path) == "both work"


def test_an_iterator_that_was_made_before_a_fork_goes_on_in_the_child(tmp_path):
    code = """
        arrivals = restore.load("model").as_completed()
        stuck.wait()
        in_child(lambda: print(sorted(name for name, _ in arrivals), flush=True))
        gate.set()
    """
    assert run(code, tmp_path) == "['a', 'b']"


def test_forks_beside_native_workers(tmp_path):
    code = """
        import signal
        LocalFile.read_into = read_into
        formats.write("big", {str(n): np.full(1 << 19, n) for n in range(8)})

        def check():
            signal.alarm(60)
            assert [int(each.sum()) >> 19 for each in tensors.result().values()] == list(range(8))

        for done in range(10):
            tensors = restore.load("big")
            while tensors.progress.tensors_done < done - 1:
                pass
            in_child(check)
            check()
    """
    run(code, tmp_path)


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_reading_starts_before_ml_dtypes_is_imported(tmp_path, stored):
    if native is None:
        pytest.skip("the Python runner casts with it")
    formats.write(tmp_path / "model", {"w": restore.cast([1.5] * 100, stored)})
    code = """
        import sys, threading, restore
        gate = threading.Event()

        class Gate:
            def find_spec(self, name, path, target=None):
                assert name != "ml_dtypes" or gate.wait(60)

        sys.meta_path.insert(0, Gate())
        tensors = restore.load("model", dtype="bfloat16")
        while tensors.progress.bytes_done < tensors.progress.bytes_total:
            pass
        gate.set()
        print(tensors["w"].result().sum(dtype=float))
    """
    assert run(code, tmp_path, prelude="") == "150.0"


def test_a_fork_does_not_wait_for_a_program_that_runs_while_it_is_imported(tmp_path):
    program = """
        import threading, __main__
        forking = threading.Thread(target=__main__.in_child, args=(int,))
        forking.start()
        forking.join()
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    code = """
        import time
        waits, sleep = [], time.sleep
        time.sleep = lambda seconds: waits.append(seconds) or sleep(seconds)
        import program
        print(len(waits))
    """
    assert run(code, tmp_path) == "0"


def test_a_child_that_is_forked_in_the_middle_of_a_patch_finishes_it(tmp_path):
    code = """
        from restore.interface import STORE, Cell, Patch

        class SetFirst(Patch):
            def __init__(self, base):
                self.base = base

            def apply(self, out):
                if os.getpid() == parent:
                    stuck.set()
                    gate.wait()
                out[0] = 1

        cell = Cell("w", restore.TensorFuture.ready("w", np.zeros(2)))
        patch = lambda snapshot: {cell: SetFirst(snapshot[0].result())}
        threading.Thread(target=STORE.transaction, args=([cell], [cell], patch), daemon=True).start()
        stuck.wait()
        in_child(lambda: print(STORE.snapshot([cell])[0].result(30), flush=True))
        gate.set()
    """
    assert run(code, tmp_path) == "[1. 0.]"


def test_a_fork_waits_for_the_lock(tmp_path):
    code = """
        from restore.runtime.threads import LOCK
        steps, forking = [], threading.Event()

        def change():
            with LOCK:
                steps.append("begun")
                stuck.set()
                forking.wait()
                gate.wait(0.2)  # a fork that did not wait would be over by now
                steps.append("ended")

        os.register_at_fork(before=forking.set)
        threading.Thread(target=change).start()
        stuck.wait()
        in_child(lambda: print(*steps, flush=True))
    """
    assert run(code, tmp_path) == "begun ended"


def test_a_child_runs_the_hooks_that_a_fork_cut_short(tmp_path):
    code = """
        from restore.interface import Future, when_all
        first = Future()
        first._promise.add_hook(lambda _: os.getpid() == parent and (stuck.set(), gate.wait()))
        joined = when_all([first])
        threading.Thread(target=first.set_result, args=(1,), daemon=True).start()
        stuck.wait()
        in_child(lambda: print(joined.result(30), flush=True))
        gate.set()
    """
    assert run(code, tmp_path) == "None"

"""The order of a load's calls to CUDA, with the CPU standing in for the device."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import formats
import restore
from formats.devices import pytorch as copying
from savedmodel.torch import load, swap
from tests.frameworks.own_code_cases import Derived, everything
from tests.frameworks.tensors import assert_same


class Backend:
    """Stands for `torch.cuda`, and tells `on_synchronize` when the host waits for the device."""

    Stream, Event, current_stream = torch.cpu.Stream, torch.cpu.Event, staticmethod(torch.cpu.current_stream)

    def __init__(self, on_synchronize):
        self.synchronize, self._thread = lambda device: on_synchronize(), threading.local()

    @contextlib.contextmanager
    def device(self, device):
        self._thread.device = device
        yield
        del self._thread.device

    @contextlib.contextmanager
    def stream(self, stream):
        yield
        assert hasattr(self._thread, "device"), "this would create a context on device 0"


@contextlib.contextmanager
def on_a_device(on_synchronize=lambda: None):
    with (
        mock.patch.object(copying, "is_staged", return_value=True),
        mock.patch.object(torch, "get_device_module", return_value=Backend(on_synchronize)),
    ):
        yield


def test_a_reload_needs_room_for_one_copy():
    model, state = nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False).state_dict()
    formats.write("model", state)
    empty, storages, room = copying.TorchDevice.empty, [], 60_000

    def used():
        return sum(not each.expired() for each in storages) * 40_000

    def allocate(device, stored, shape):
        assert used() + 40_000 <= room
        storages.append(StorageWeakRef((tensor := empty(device, stored, shape)).untyped_storage()))
        return tensor

    storages.append(StorageWeakRef(model.weight.untyped_storage()))
    with (
        on_a_device(),
        mock.patch.object(copying.TorchDevice, "free_bytes", lambda _: room - used()),
        mock.patch.object(copying.TorchDevice, "empty", allocate),
    ):
        for source in "model", restore.load("model"), "model":
            load(model, source).result()
        assert len(storages) == 4
        for too_large in lambda: load(model, "model", dtype="float64"), lambda: swap(model, "model"):
            with pytest.raises(restore.LimitError):
                too_large()
    assert_same(model.state_dict(), state)


def test_own_code_runs_on_a_device_and_is_undone():
    def build():
        return nn.Sequential(nn.Linear(2, 2), Derived())

    formats.write("model", (source := build()).state_dict())
    formats.write("extra", build().state_dict() | {"1.other": torch.ones(1)})
    with on_a_device():
        for fill in load, swap:
            fill(model := build(), "model").result()
            with pytest.raises(restore.MismatchError, match="1.other"):
                fill(model, "extra").result()
            assert_same(everything(model), everything(source))


def test_queued_kernels_end_before_old_weights_go():
    formats.write("model", {"weight": torch.ones(2, 2)})
    for fill in load, swap:
        model, seen = nn.Linear(2, 2, bias=False), []
        old = model.weight.data_ptr()
        with on_a_device(lambda model=model, seen=seen: seen.append(model.weight.data_ptr())):
            fill(model, "model").result()
        assert seen[0] == old != model.weight.data_ptr()


def test_a_change_of_layout_ends_before_its_future_resolves():
    formats.write("model", state := nn.Conv2d(2, 2, 2, bias=False).state_dict())
    model, events, copy = (
        nn.Conv2d(2, 2, 2, bias=False).to(memory_format=torch.channels_last),
        [],
        torch.Tensor.copy_,
    )

    def noting_copy(target, source, **options):
        events.append("copy")
        return copy(target, source, **options)

    def note_wait():
        if (
            type(model.weight) is not nn.Parameter
            and threading.current_thread() is not threading.main_thread()
        ):
            events.append("wait")

    with on_a_device(note_wait), mock.patch.object(torch.Tensor, "copy_", noting_copy):
        load(model, "model").result()
    assert events[-2:] == ["copy", "wait"]
    assert_same(model.state_dict(), state)

"""`savedmodel.torch.swap` and `hold`."""

import asyncio
import contextlib
import copy
import gc
import os
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import formats
import restore
from restore.testing import held
from savedmodel.torch import calls, hold, load, swap
from tests.frameworks.tensors import IDS, Net, assert_refused, assert_same
from tests.savedmodel.service.harness import until

PATIENCE = 60


class Pausing(nn.Sequential):
    """Stops between its two layers, the first time."""

    def __init__(self, value):
        super().__init__(*(nn.Linear(1, 1, bias=False) for _ in range(2)))
        for layer in self:
            nn.init.constant_(layer.weight, value)
        self.halfway, self.go_on = threading.Event(), threading.Event()

    def forward(self):
        x = self[0](torch.ones(1))
        self.halfway.set()
        assert self.go_on.wait(PATIENCE)
        return self[1](x).item()


@contextlib.contextmanager
def gates():
    """Gives a list of the gates that have found a call under way. They stay closed until it ends."""
    busy, is_quiet = [], calls._Gate.is_quiet
    with (
        mock.patch.object(calls._Gate, "is_quiet", lambda gate: is_quiet(gate) or busy.append(gate)),
        mock.patch.object(calls, "_FIRST_TIMEOUT_SECONDS", PATIENCE),
    ):
        yield busy


def test_a_swap_waits_for_a_call_that_began_before_it():
    model = Pausing(2)
    formats.write("new", Pausing(3).state_dict())
    with ThreadPoolExecutor() as pool, gates() as busy:
        early = pool.submit(model)
        assert model.halfway.wait(PATIENCE)
        swapping = swap(model, "new")
        until(lambda: busy)
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):  # as by another thread
            late = pool.submit(model)
            until(lambda: busy[-1]._waiting)
        assert not swapping.done()
        model.go_on.set()
        assert (early.result(), late.result()) == (4, 9)
    swapping.result(PATIENCE)
    assert model() == 9 and vars(model).keys() == vars(Pausing(0)).keys()


def test_calls_see_one_version_through_many_swaps():
    versions, model, is_done = [Net(seed).eval() for seed in range(2)], Net(0).eval(), False
    outputs = [each(IDS) for each in versions]
    for number, each in enumerate(versions):
        formats.write(f"v{number}", each.state_dict())

    def serve():
        seen = set()
        while not is_done:
            output = model(IDS)
            seen.add([torch.equal(output, each) for each in outputs].index(True))
        return seen

    with ThreadPoolExecutor() as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for number in range(1, 20):
                swap(model, f"v{number % 2}").result(PATIENCE)
                assert_same(model(IDS), outputs[number % 2])
        finally:
            is_done = True
        assert set().union(*(each.result() for each in servers)) == {0, 1}


def test_a_failed_or_overtaken_swap_changes_nothing():
    model, new = Net(0).eval(), Net(1).state_dict()
    before = model(IDS)
    with held(new) as damaged:
        swapping = swap(model, damaged)
        assert_same(model(IDS), before)
        damaged.corrupt("norm.bias")
        assert isinstance(swapping["embed.weight"].exception(PATIENCE), restore.CorruptCheckpointError)
    with held(new) as first, held(new) as second:
        overtaken, cancelled = swap(model, first), swap(model, second)
        cancelled.cancel()
    assert all(isinstance(each.exception(), restore.RestoreCancelledError) for each in (overtaken, cancelled))
    assert_same(model(IDS), before)


def test_a_compiled_model_swaps_and_frees_its_old_weights():
    versions = [nn.Linear(200, 200) for _ in range(2)]
    for number, each in enumerate(versions):
        formats.write(f"v{number}", each.state_dict())
    loading = load(model := nn.Linear(200, 200, device="meta"), "v0")
    loading.result()
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.ones(200)
    assert_same(compiled(x), versions[0](x))
    gc.collect()
    old = weakref.ref(model.weight.untyped_storage())
    swap(compiled, "v1").result()
    assert old() is None
    assert_same(compiled(x), versions[1](x))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = nn.Linear(2, 2)

    def forward(self, x):
        return self.part(self.part(x))


def compile_in_place(model, **options):
    model.compile(**options)
    return model


def compile_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def swap_during_a_compiled_call(path, compile_):
    torch.compiler.reset()
    versions, x = [Twice() for _ in range(2)], torch.ones(2)
    formats.write("new", versions[1].get_submodule(path).state_dict(), overwrite=True)
    model, started, go_on = copy.deepcopy(versions[0]), threading.Event(), threading.Event()

    def pausing_backend(graph, _):
        return lambda *inputs: (started.set(), go_on.wait(PATIENCE), graph(*inputs))[-1]

    compiled = compile_(model, backend=pausing_backend, fullgraph=True)
    with ThreadPoolExecutor() as pool, gates() as busy:
        early = pool.submit(compiled, x)
        assert started.wait(PATIENCE)
        swapping = swap(model.get_submodule(path), "new")
        until(lambda: busy or swapping.done())
        late = pool.submit(compiled, x)
        until(lambda: swapping.done() or busy[-1]._waiting)
        go_on.set()
        assert_same(early.result(), versions[0](x))
        assert_same(late.result(), versions[1](x))
    assert getattr(type(compiled), calls._CALL_ATTRIBUTE) is None


def test_a_swap_waits_for_a_compiled_call():
    for compile_ in torch.compile, compile_in_place, compile_forward:
        swap_during_a_compiled_call("", compile_)


def test_a_swap_of_a_part_waits_for_the_compiled_model_around_it():
    for compile_ in torch.compile, compile_in_place, compile_forward:
        swap_during_a_compiled_call("part", compile_)


def test_a_gate_makes_no_other_model_compile_again():
    class Broken(Twice):
        def forward(self, x):
            torch._dynamo.graph_break()
            return self.part(x)

    (other := Twice()).part = Broken()
    calls_of = torch.compile(other, backend="eager"), torch.compile(Twice().__call__, backend="eager")
    expected = [call(torch.ones(2)) for call in calls_of]
    with calls._Gate(Twice()), torch.compiler.set_stance("fail_on_recompile"):
        for call, output in zip(calls_of, expected, strict=True):
            assert_same(call(torch.ones(2)), output)


def test_a_child_forked_during_a_swap_keeps_the_old_weights():
    model = Pausing(2)
    formats.write("new", Pausing(3).state_dict())
    with ThreadPoolExecutor() as pool, gates() as busy:
        pool.submit(model)
        assert model.halfway.wait(PATIENCE)
        swapping = swap(model, "new")
        until(lambda: busy)
        if not (child := os.fork()):
            try:
                signal.alarm(PATIENCE)
                assert model[0](torch.ones(1)) == 2
                assert isinstance(swapping.exception(), restore.RestoreCancelledError)
                swap(model, "new").result()
                os._exit(int(model[0](torch.ones(1))))
            finally:
                os._exit(1)
        model.go_on.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    swapping.result(PATIENCE)
    assert model() == 9


def test_a_backward_pass_that_needs_the_old_weights_raises():
    formats.write("new", nn.LayerNorm(2).state_dict())
    for fill in load, swap:
        loss = (model := nn.LayerNorm(2))(torch.randn(2, requires_grad=True)).sum()
        fill(model, "new").result()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def scaling(value):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


def test_an_activation_checkpoint_does_not_recompute_with_new_weights():
    formats.write("new", scaling(3).state_dict())
    for use_reentrant in False, True:
        model, other, x = scaling(2).requires_grad_(False), scaling(5), torch.ones(1, requires_grad=True)
        swap(other, "new").result()  # with no checkpoint open, which the next swap must not take for granted
        stale, unrelated = (checkpoint(each, x, use_reentrant=use_reentrant) for each in (model, other))
        swap(model, "new").result()
        with pytest.raises(RuntimeError, match="swapped after its forward pass"):
            stale.backward()
        unrelated.backward()
        checkpoint(model, x, use_reentrant=use_reentrant).backward()
        assert x.grad == 3 + 3
        del stale, unrelated


def test_autocast_forgets_the_old_weights_in_every_thread():
    formats.write("new", scaling(3).state_dict())
    for fill in load, swap:
        model = scaling(2)
        with ThreadPoolExecutor() as pool, torch.no_grad(), torch.autocast("cpu"):
            assert model(torch.ones(1)) == 2
            pool.submit(fill, model, "new").result().result()
            assert model(torch.ones(1)) == 3


def test_a_frozen_model_is_refused():
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx, config

    def without_a_compiler(graph, inputs):
        """Inductor's freezing, but not its C++, which would take most of a minute."""
        return compile_fx.compile_fx(graph, inputs, inner_compile=lambda x, *_, **__: make_boxed_func(x))

    formats.write("new", scaling(3).state_dict())
    model = scaling(2)
    with held(scaling(3).state_dict()) as source:
        earlier = swap(model, source)
        with torch.no_grad(), config.patch(freezing=True, compile_threads=1):
            assert torch.compile(model, backend=without_a_compiler)(torch.ones(1, 1)) == 2
        source.release()
        assert "compiled with freezing" in str(earlier.exception(PATIENCE))
    for fill in load, swap:
        assert_refused(fill, model, "compiled with freezing", source="new")


def test_a_later_load_cancels_the_swaps_that_it_overlaps():
    model, sibling = nn.Sequential(scaling(1), scaling(1)), scaling(1)
    formats.write("whole", nn.Sequential(scaling(3), scaling(3)).state_dict())
    formats.write("part", scaling(4).state_dict())
    for fill in load, swap:
        with held(scaling(2).state_dict()) as first, held(scaling(2).state_dict()) as second:
            inner, apart = swap(model[0], first), swap(sibling, second)
            fill(model, "whole").result()
            second.release()
            apart.result(PATIENCE)
        with held(nn.Sequential(scaling(2), scaling(2)).state_dict()) as source:
            outer = swap(model, source)
            fill(model[1], "part").result()
        assert all(isinstance(each.exception(), restore.RestoreCancelledError) for each in (inner, outer))
        assert [each.weight.item() for each in (*model, sibling)] == [3, 4, 2]


class Pooled(Pausing):
    def forward(self):
        with ThreadPoolExecutor() as pool:
            x = pool.submit(self[0], torch.ones(1)).result()
            self.halfway.set()
            assert self.go_on.wait(PATIENCE)
            return pool.submit(self[1], x).result().item()


class Generating(Pausing):
    def forward(self, x):
        return self[0](x)

    def generate(self):
        x = self(torch.ones(1))
        self.halfway.set()
        assert self.go_on.wait(PATIENCE)
        return self(x).item()


def held_request(model):
    with hold(model), ThreadPoolExecutor() as pool:
        x = model[0](torch.ones(1))
        model.halfway.set()
        assert model.go_on.wait(PATIENCE)
        with hold(model[1]):
            return pool.submit(model[1], x).result().item()


def test_a_request_of_many_calls_and_threads_sees_one_version():
    formats.write("new", Pausing(3).state_dict())
    for model, request in (
        (Pooled(2), lambda model: model()),
        (Generating(2), lambda model: model.generate()),
        (Pausing(2), held_request),
    ):
        with ThreadPoolExecutor() as pool, gates() as busy, waits() as waiting:
            early = pool.submit(request, model)
            assert model.halfway.wait(PATIENCE)
            swapping = swap(nn.Sequential(model), "new", rename=lambda name: f"0.{name}")
            until(lambda: busy)
            late = pool.submit(request, model)
            until(lambda: waiting)
            assert not swapping.done()
            model.go_on.set()
            assert (early.result(PATIENCE / 2), late.result()) == (4, 9)
        swapping.result(PATIENCE)
        assert vars(model).keys() == vars(Pausing(0)).keys()


@contextlib.contextmanager
def waits():
    """Gives a list that grows when a thread waits at a gate."""
    waiting = []

    class Watched(calls.Future):
        def result(self, *args):
            waiting.append(self)
            return super().result(*args)

    with mock.patch.object(calls, "Future", Watched):
        yield waiting


def test_a_model_that_is_copied_at_a_gate_is_its_own():
    model = Generating(2)
    del model.halfway, model.go_on
    with calls._Gate(model):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in copies:
        nn.init.constant_(each[0].weight, 5)
        each.halfway = each.go_on = threading.Event()
        assert each.generate() == 25


def test_tasks_hold_a_model_without_blocking_their_loop():
    model, x = scaling(2), torch.ones(1)
    formats.write("new", scaling(3).state_dict())

    async def request(go_on):
        async with hold(model):
            first = model(x)
            await go_on.wait()
            async with hold(model):
                return (await asyncio.to_thread(model, first)).item()

    async def main(busy):
        early = asyncio.create_task(request(go_on := asyncio.Event()))
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="holds this model"):
            load(model, "new")
        swap(model, "new")
        until(lambda: busy)
        late = asyncio.create_task(request(go_on))
        await asyncio.sleep(0)
        go_on.set()
        return await asyncio.wait_for(asyncio.gather(early, late), PATIENCE / 2)

    with gates() as busy:
        assert asyncio.run(main(busy)) == [4, 9]

"""The process that holds gRPC's connections: its life, and clients that keep it waiting or leave."""

import contextlib
import math
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from benchmarks.harness import status_bytes
from formats.protos.tensors import TensorProto, encode_shape
from savedmodel.protocol import messages
from tests.savedmodel.service.drop_in.harness import (
    HEALTH,
    PREDICTION,
    Client,
    Toy,
    fails,
    grpc_address,
    predict_request,
)
from tests.savedmodel.service.harness import (
    PATIENCE,
    Line,
    Server,
    is_running,
    publish,
    until,
    with_descriptor_limit,
)

SERVING = 1


class GrpcServer(Server):
    """With a port and a Unix socket for gRPC, and two models."""

    def __init__(self, root, *options):
        publish(root, "line", 1, Line(1))
        publish(root, "toy", 1, Toy())
        super().__init__(root, *options)
        self.addresses = {"tcp": grpc_address(self), "unix": f"unix:{self.socket}.grpc"}
        until(lambda: self.request("/readyz").status == 200)

    def arguments(self, options, poll):
        listening = ["--grpc-port", 0, "--grpc-socket", f"{self.socket}.grpc", "--access-log"]
        return super().arguments([*listening, *options], poll)


class Cramped(GrpcServer):
    """It has descriptors for 40 open calls."""

    program = with_descriptor_limit(120)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with GrpcServer(tmp_path_factory.mktemp("root")) as running:
        yield running


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with GrpcServer(tmp_path_factory.mktemp("root"), "--timeout", 2, "--max-requests", 2) as running:
        yield running


@contextlib.contextmanager
def held_back(client, path, request=b""):
    """Begins a call, and gives its future and a function that sends its request."""
    gate = threading.Event()

    def requests():
        gate.wait()
        yield request

    try:
        client.health()
        call = client.channel.stream_unary(path).future(requests(), PATIENCE)
        client.health()  # calls on one open connection are taken in order
        yield call, gate.set
    finally:
        gate.set()


@contextlib.contextmanager
def half_sent(address, request, gate):
    """Gives the future of a call whose last megabyte a proxy holds back until the gate opens."""
    host, _, port = address.rpartition(":")
    is_held = threading.Event()

    def forward(source, target, most_bytes=math.inf):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if (most_bytes := most_bytes - len(data)) < 0:
                    is_held.set()
                    gate.wait(PATIENCE)
                target.sendall(data)

    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        Client(f"127.0.0.1:{proxy.getsockname()[1]}") as client,
    ):
        call = client.channel.unary_unary(PREDICTION + "Predict").future(request, PATIENCE)
        call.add_done_callback(lambda _: is_held.set())
        with proxy.accept()[0] as near, socket.create_connection((host, port)) as far:
            for arguments in ((near, far, len(request) - 2**20), (far, near)):
                threading.Thread(target=forward, args=arguments, daemon=True).start()
            assert is_held.wait(PATIENCE)
            yield call


def test_the_front_answers_while_the_gateway_is_held_up(server):
    os.kill(gateway := server.gateway(), signal.SIGSTOP)
    try:
        with Client(grpc_address(server)) as client, fails("DEADLINE_EXCEEDED"):
            client.predict("line", ids=np.int32([0]), timeout=0.2)
        assert server.answer("line") == 1
    finally:
        os.kill(gateway, signal.SIGCONT)


def test_each_call_gets_its_own_answer_among_calls_that_are_cancelled(server):
    def call_and_cancel(number):
        predict = client.channel.unary_unary(PREDICTION + "Predict")
        for turn in range(25):
            x = np.full(100_000 if turn % 8 == 0 else 1, number * 100 + turn, np.float32)
            abandoned = predict.future(predict_request("toy", x=-x).SerializeToString())
            answer = client.predict("toy", x=x) if turn % 2 else None
            abandoned.cancel()
            answer = answer or client.predict("toy", x=x)
            assert answer.outputs["double"].float_val == (2 * x).tolist()

    with Client(grpc_address(server)) as client, ThreadPoolExecutor(8) as pool:
        list(pool.map(call_and_cancel, range(8)))


def test_requests_that_fail_do_not_stay_in_the_front(server):
    size, before = 16 << 20, status_bytes("VmRSS", server.process.pid)
    with Client(grpc_address(server)) as client:
        for _ in range(12):
            with fails("INVALID_ARGUMENT"):
                client.predict("line", unknown=np.zeros(size, np.uint8))
            assert status_bytes("VmRSS", server.process.pid) < before + 4 * size


def test_a_gateway_that_dies_is_replaced_on_the_same_addresses(server):
    with Client(grpc_address(server)) as client:
        watch = client.channel.unary_stream(HEALTH + "Watch")(b"", PATIENCE)
        next(watch)
        os.kill(lost := server.gateway(), signal.SIGKILL)
        with fails("UNAVAILABLE"):
            next(watch)
    assert server.answer("line") == 1
    for address in server.addresses.values():
        with Client(address) as client:
            grpc.channel_ready_future(client.channel).result(PATIENCE)
            assert client.answer("line") == 1
    assert server.gateway() != lost and server.logged("gateway-lost")
    assert server.metric("gateway_restarts_total") == 1


def test_metadata_that_is_not_utf8_stays_out_of_the_log(server):
    options = [("grpc.enable_http_proxy", 0), ("grpc.primary_user_agent", b"J\xf6rg")]
    fields = {"path": HEALTH + "Check", "status": "OK"}
    before = len(server.logged("request", **fields))
    with grpc.insecure_channel(grpc_address(server), options) as channel:
        channel.unary_unary(HEALTH + "Check")(b"", PATIENCE)
    until(lambda: server.logged("request", **fields)[before:])
    assert not [record for record in server.records if "xf6rg" in str(record)]


@pytest.mark.heavy
def test_a_gateway_that_dies_as_it_starts_is_replaced_too(tmp_path):
    with GrpcServer(tmp_path) as server:
        os.kill(first := server.gateway(), signal.SIGKILL)
        os.kill(until(lambda: (pid := server.gateway()) != first and pid), signal.SIGKILL)
        until(lambda: len(server.logged("gateway-lost")) == 2)
        os.kill(until(server.gateway), signal.SIGHUP)
        with Client(grpc_address(server)) as client:
            grpc.channel_ready_future(client.channel).result(PATIENCE)
            assert client.answer("line") == 1
        assert server.metric("gateway_restarts_total") == 2


@pytest.mark.heavy
@pytest.mark.parametrize("is_draining", [False, True])
def test_the_gateway_ends_with_a_front_that_is_killed(tmp_path, is_draining):
    with (
        GrpcServer(tmp_path, "--timeout", 10 * PATIENCE) as server,
        Client(grpc_address(server)) as client,
        held_back(client, PREDICTION + "Predict"),
    ):
        gateway = server.gateway()
        if is_draining:
            server.process.terminate()
            until(lambda: client.channel.unary_unary(HEALTH + "Check").future(b"").exception())
        server.process.kill()
        until(lambda: not is_running(gateway))


@pytest.mark.heavy
def test_a_call_that_has_begun_outlives_a_signal_to_every_process(tmp_path):
    request = predict_request("line", ids=np.int32([0])).SerializeToString()
    with (
        GrpcServer(tmp_path) as server,
        Client(server.addresses["unix"]) as client,
        held_back(client, PREDICTION + "Predict", request) as (call, send),
    ):
        for pid in (server.gateway(), server.process.pid):
            os.kill(pid, signal.SIGTERM)
        until(lambda: server.logged("draining"))
        send()
        assert messages.PredictResponse.FromString(call.result()).outputs["y"].float_val == [1001]
        assert server.process.wait(PATIENCE) == 0
        assert not os.path.exists(f"{server.socket}.grpc") and not server.logged("gateway-lost")


@pytest.mark.heavy
@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_a_silent_peer_is_dropped(impatient, transport):
    kind, _, rest = impatient.addresses[transport].partition(":")
    with socket.socket(socket.AF_UNIX if transport == "unix" else socket.AF_INET) as silent:
        silent.settimeout(PATIENCE)
        silent.connect(rest if transport == "unix" else (kind, int(rest)))
        while silent.recv(4096):
            pass


@pytest.mark.heavy
def test_requests_that_never_arrive_are_dropped_and_keep_no_call_waiting(impatient):
    with (
        Client(grpc_address(impatient)) as client,
        held_back(client, PREDICTION + "Classify") as (first, _),
        held_back(client, PREDICTION + "Classify") as (second, _),
    ):
        assert client.answer("line") == 1
        for call in (first, second):
            with fails("DEADLINE_EXCEEDED", "did not arrive"):
                call.result()
        until(lambda: len(impatient.logged("request", status="DEADLINE_EXCEEDED")) == 2)


@pytest.mark.heavy
def test_requests_that_never_arrive_leave_room_for_probes(tmp_path):
    with Cramped(tmp_path) as server, Client(grpc_address(server)) as client, contextlib.ExitStack() as calls:
        for _ in range(30):
            calls.enter_context(held_back(client, PREDICTION + "Classify"))
        with fails("UNAVAILABLE", "on their way"):
            client.answer("line")
        assert client.health() == SERVING


@pytest.mark.heavy
def test_requests_on_their_way_are_refused_past_the_gateways_bound(tmp_path):
    request = predict_request("line", unknown=np.zeros(60 << 20, np.uint8)).SerializeToString()
    gate = threading.Event()
    with GrpcServer(tmp_path, "--timeout", PATIENCE) as server, contextlib.ExitStack() as calls:

        def begin(count):
            return [calls.enter_context(half_sent(grpc_address(server), request, gate)) for _ in range(count)]

        oldest, others = begin(8), begin(4)
        assert not any(call.done() for call in oldest + others)
        others += begin(8)
        with fails("UNAVAILABLE", "1.0 GiB of requests are on their way"):
            others[0].result()
        with Client(grpc_address(server)) as client:
            assert client.answer("line") == 1
        assert not any(call.done() for call in oldest)
        for call in oldest[1:] + others:
            call.cancel()
        gate.set()
        with fails("INVALID_ARGUMENT", "'unknown'"):
            oldest[0].result()


@pytest.mark.heavy
@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_an_unread_answer_is_dropped_and_its_connection_goes_on(impatient, transport):
    many = TensorProto(dtype="DT_FLOAT", tensor_shape=encode_shape([400_000]), float_val=[1])
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]  # so it takes in little unasked
    fields = {"path": PREDICTION + "Predict", "status": "CANCELLED"}
    before = len(impatient.logged("request", **fields))
    with grpc.insecure_channel(impatient.addresses[transport], options) as channel:
        watch = channel.unary_stream(HEALTH + "Watch")(b"")
        next(watch)
        unread = channel.unary_stream(PREDICTION + "Predict")(
            predict_request("toy", x=many).SerializeToString()
        )
        [dropped] = until(lambda: impatient.logged("request", **fields)[before:])
        assert dropped["seconds"] >= 2
        with fails("CANCELLED"):
            next(unread)
        assert watch.is_active()


@pytest.mark.heavy
def test_watchers_of_health_leave_room_for_calls(tmp_path):
    def is_let_in(watch):
        with contextlib.suppress(grpc.RpcError):
            return bool(next(watch))

    with Cramped(tmp_path) as server, Client(grpc_address(server)) as client:
        begin = client.channel.unary_stream(HEALTH + "Watch")
        watches = [watch for watch in (begin(b"") for _ in range(100)) if is_let_in(watch)]
        assert len(watches) == 20 and client.answer("line") == 1
        watches.pop().cancel()
        until(lambda: is_let_in(begin(b"")))

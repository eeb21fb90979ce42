"""The rows of the `service` section that time gRPC: a small call, and the harm that large messages do."""

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from benchmarks.harness import MIB, Process, Row, status_bytes
from formats.protos.schema import Message
from savedmodel.service.settings import MAX_REQUEST_BYTES
from tests.savedmodel.service.drop_in.harness import PREDICTION, Client, grpc_address, predict_request
from tests.savedmodel.service.harness import Server

_CALLS = 200
_BURST = 48
_ANSWER_NUMBERS = 16_000_000  # about as many bytes as the largest request


def rows(server: Server, repeats: int) -> list[Row]:
    """The server has the models of `service_calls`."""
    address = grpc_address(server)
    with Client(address) as client, Process() as process, ThreadPoolExecutor(2) as pool:
        predict = client.channel.unary_unary(PREDICTION + "Predict")
        request = predict_request("small", ids=np.int32([0])).SerializeToString()

        def call() -> None:
            predict(request)

        quiet = [statistics.median(_seconds(call) for _ in range(_CALLS)) * 1000 for _ in range(repeats + 1)]
        healthz, small = [], []
        for _ in range(repeats):
            # In a process of their own, whose GIL the probes do not wait for.
            sending = pool.submit(process, _send_large_messages, address)
            slowest_call = pool.submit(_slowest_ms, call, sending.done)
            healthz.append(_slowest_ms(lambda: server.json("/healthz"), sending.done))
            small.append(slowest_call.result())
            sending.result()
        peak = status_bytes("VmHWM", server.gateway())
        process(_send_burst, address, server.gateway())
        burst_peak = status_bytes("VmHWM", server.gateway())
    case = "during gRPC messages of 64 MiB, each way and with gzip"
    return [
        Row("p50 of one small gRPC call", quiet[1:], " ms"),
        Row(f"{case}: slowest /healthz", healthz, " ms", at_most=100),
        Row(f"{case}: slowest small gRPC call", small, " ms", at_most=100),
        Row(f"{case}: the gateway's peak memory", [peak / MIB], " MiB"),
        Row(
            f"during {_BURST} gRPC requests of 64 MiB at once: the gateway's peak memory",
            [burst_peak / MIB],
            " MiB",
            at_most=2048,
        ),
    ]


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _slowest_ms(probe: Callable[[], object], is_over: Callable[[], bool]) -> float:
    slowest = 0.0
    while not is_over():
        slowest = max(slowest, _seconds(probe))
        time.sleep(0.005)
    return slowest * 1000


def _large_request() -> Message:
    """It names an input that the model lacks, which only a worker finds out."""
    return predict_request("costly", signature="spin", unknown=np.zeros(MAX_REQUEST_BYTES - 100, np.uint8))


def _send_burst(address: str, gateway: int) -> None:
    """The gateway is paused while the calls begin, or they would come only as fast as we copy them."""
    request = _large_request().SerializeToString()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(address)) for _ in range(_BURST)]
        for client in clients:
            client.health()
        os.kill(gateway, signal.SIGSTOP)
        try:
            calls = [each.channel.unary_unary(PREDICTION + "Predict").future(request) for each in clients]
        finally:
            os.kill(gateway, signal.SIGCONT)
        codes = {call.code().name for call in calls}
    assert {"INVALID_ARGUMENT"} <= codes <= {"INVALID_ARGUMENT", "UNAVAILABLE"}


def _send_large_messages(address: str) -> None:
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    large = _large_request()
    with grpc.insecure_channel(address, options) as channel:
        predict = channel.unary_unary(PREDICTION + "Predict", lambda request: request.SerializeToString())
        for compression in (None, grpc.Compression.Gzip):
            assert "'unknown'" in predict.future(large, compression=compression).details()
        predict(predict_request("costly", signature="numbers", count=np.array(_ANSWER_NUMBERS, np.int32)))

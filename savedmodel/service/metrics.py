"""What `/metrics` reports. Labels come from the names of what is served, never from a request."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeVar

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from formats import storage
from formats.errors import printable
from savedmodel.protocol.status import code_of

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 100, 300, 1e3)
_MICROSECONDS = [10 * 1.8**power for power in range(33)]  # TensorFlow Serving's buckets
_ROWS = [2**power for power in range(11)]
_VERSION_LABELS = ("model", "version", "route", "entrypoint", "status")
_TENSORFLOW = ":tensorflow:serving:"

_Metric = TypeVar("_Metric", prometheus.Counter, prometheus.Gauge, prometheus.Histogram)


@functools.cache
def _api_of(method: str) -> str:
    return method.title().replace("_", "")


class _BucketRequests(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("savedmodel_bucket_requests", "Requests to buckets.", labels=["kind"])
        for kind, count in storage.request_counts().items():
            family.add_metric([kind], count)
        yield family


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(_BucketRequests())

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"savedmodel_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"savedmodel_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(
                f"savedmodel_{name}", text, labels, registry=registry, buckets=_SECONDS
            )

        self.restored_bytes = counter("restored_bytes", "Stored bytes that loads have read.", "model")
        self.sent_bytes = counter("sent_bytes", "Bytes of tensors sent, and not shared.", "model")
        self.load_failures = counter("load_failures", "Loads that failed or were refused.", "model")
        self.scan_failures = counter("scan_failures", "Scans of the root or of a model that failed.")
        self.worker_restarts = counter("worker_restarts", "Call workers that were replaced.", "reason")
        self.gateway_restarts = counter("gateway_restarts", "gRPC gateways that were replaced.")
        self.live_version = gauge("live_version", "The version that answers by default.", "model")
        self.memory = gauge("memory_reserved_bytes", "Memory of versions that are loading, live or in use.")
        self.memory_limit = gauge("memory_limit_bytes", "The value of --memory-limit, or 0.")
        self.config_refused = gauge("config_refused", "1 while the config file is refused, and not in force.")
        self.clients = gauge("attached_clients", "Attachments that keep a version in memory.")
        self.time_to_ready = histogram(
            "time_to_ready_seconds", "From a load's start until it is live.", "model"
        )
        self.reader_waits = histogram("reader_wait_seconds", "Waits for a version or for its tensors.")
        self.requests = histogram("request_seconds", "HTTP requests.", "model", "route", "code")
        self.batch_rows = prometheus.Histogram(
            "savedmodel_batch_rows", "Rows in a batch.", ["model"], registry=registry, buckets=_ROWS
        )
        self._version_requests = histogram("version_request_seconds", "Calls, by version.", *_VERSION_LABELS)
        self.served_models: Container[str] = ()
        # By model. `labels` checks its arguments and takes a lock, which is much of a small call's time.
        self._series: dict[str, dict[tuple[Any, ...], Any]] = {}
        self._live_versions: set[tuple[str, int]] = set()

        def in_microseconds(name: str, text: str, last_label: str) -> prometheus.Histogram:
            labels = ["model_name", "API", last_label]
            return prometheus.Histogram(
                _TENSORFLOW + name, text, labels, registry=registry, buckets=_MICROSECONDS
            )

        self._call_latency = in_microseconds("request_latency", "Calls, in microseconds.", "entrypoint")
        self._runtime_latency = in_microseconds("runtime_latency", "Runs, in microseconds.", "runtime")
        # The library would add `_total` to a Counter's name, so this is a Gauge that `render` retypes.
        self._calls = prometheus.Gauge(
            f"{_TENSORFLOW}request_count", "Calls.", ["model_name", "status"], registry=registry
        )

    def observe_call(
        self,
        model: str,
        version: int | None,
        method: str,
        entrypoint: str,
        error: BaseException | None,
        seconds: float,
        run_seconds: float | None,
    ) -> None:
        """A request to run a model. `model` is "" unless it is served; `entrypoint` is REST or GRPC."""
        api, status = _api_of(method), code_of(error)
        self.series(self._calls, model, status).inc()
        if error is None:
            self.series(self._call_latency, model, api, entrypoint).observe(seconds * 1e6)
        if run_seconds:
            self.series(self._runtime_latency, model, api, "TF1").observe(run_seconds * 1e6)
        if (model, version) in self._live_versions:
            self.series(self._version_requests, model, version, method, entrypoint, status).observe(seconds)

    def series(self, metric: _Metric, model: str, *labels: object) -> _Metric:
        """Of a metric whose first label is a model's name. It is dropped once that model is not served."""
        known, key = self._series.setdefault(model, {}), (metric, *labels)
        found: _Metric = known.get(key) or known.setdefault(key, metric.labels(printable(model), *labels))
        return found

    def add_version(self, model: str, version: int) -> None:
        self._live_versions.add((model, version))

    def remove_version(self, model: str, version: int) -> None:
        """Drop its series, or the page would grow with every version."""
        self._live_versions.discard((model, version))
        self._drop(model, lambda key: key[:2] == (self._version_requests, version))

    def drop_unserved_models(self) -> None:
        for model in [each for each in self._series if each and each not in self.served_models]:
            self._drop(model, lambda _: True)
            del self._series[model]

    def _drop(self, model: str, is_chosen: Callable[[tuple[Any, ...]], bool]) -> None:
        known = self._series.get(model, {})
        for metric, *labels in list(filter(is_chosen, known)):
            del known[metric, *labels]
            with contextlib.suppress(KeyError):  # two names may print alike
                metric.remove(printable(model), *labels)

    def render(self) -> tuple[bytes, str]:
        """The page, and its content type."""
        self.drop_unserved_models()  # a call may have ended after its model was removed
        declaration = f"# TYPE {_TENSORFLOW}request_count ".encode()
        page = prometheus.generate_latest(self._registry)
        page = page.replace(declaration + b"gauge", declaration + b"counter", 1)
        return page, "text/plain; version=0.0.4; charset=utf-8"

"""The methods of TensorFlow Serving's two services, and of the standard health service."""

import asyncio
import functools
import time

from formats.errors import CheckpointNotFoundError
from formats.protos.schema import Message
from savedmodel.errors import InputError
from savedmodel.protocol import messages
from savedmodel.protocol.messages import PACKAGE
from savedmodel.protocol.status import code_of_load
from savedmodel.service.config.models import models_of
from savedmodel.service.inference.grpc_codec import GrpcCodec
from savedmodel.service.metrics import Metrics
from savedmodel.service.settings import Settings
from savedmodel.service.traffic import ByteBudget, Held, OverloadedError
from savedmodel.service.transport.caller import Caller
from savedmodel.service.transport.grpc.envelope import model_spec_of
from savedmodel.service.transport.grpc.rpc import Access, Method, Rpc
from savedmodel.service.versions.configuring import Configurator
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Load
from savedmodel.service.versions.version_lookup import Finder

_CALLS = {
    "Predict": "predict",
    "Classify": "classify",
    "Regress": "regress",
    "MultiInference": "multi_inference",
}
_SERVICES = ("PredictionService", "ModelService")
# The whole server, and each service. TensorFlow Serving leaves out the package.
_HEALTH_NAMES = {"", *_SERVICES, *(f"{PACKAGE}.{name}" for name in _SERVICES)}
_SIGNATURES = "signature_def"


class Services:
    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        manager: Manager,
        finder: Finder,
        configurator: Configurator,
        caller: Caller,
    ) -> None:
        assert settings.grpc
        self._options, self._metrics, self._manager = settings.grpc, metrics, manager
        self._finder, self._configurator, self._caller = finder, configurator, caller
        self._bodies = ByteBudget("gRPC requests")
        # A message's size is known only once it is all here, so those on their way are bounded by number.
        self._arriving = asyncio.Semaphore(settings.max_requests)

    def methods(self) -> dict[str, dict[str, Method]]:
        """By the full name of the service, and the method's own."""
        calls = {name: Method(functools.partial(self._call, method)) for name, method in _CALLS.items()}
        table = {
            f"{PACKAGE}.PredictionService": calls | {"GetModelMetadata": Method(self._metadata)},
            f"{PACKAGE}.ModelService": {
                "GetModelStatus": Method(self._status),
                "HandleReloadConfigRequest": Method(self._reload_config, Access.CHANGE),
            },
        }
        if self._options.health_service:
            table["grpc.health.v1.Health"] = {
                "Check": Method(self._check_health, Access.PROBE),
                "Watch": Method(self._watch_health, Access.PROBE),
            }
        return table

    def _choice(self, rpc: Rpc, spec: Message) -> tuple[str, int | None, str | None]:
        """The name, number and label that a ModelSpec asks for."""
        if not spec.name:
            raise InputError("the request has no model_spec with a name.")
        rpc.model = self._finder.model(spec.name).name
        return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label or None

    def _find(self, rpc: Rpc, spec: Message) -> Load:
        load = self._finder.live(*self._choice(rpc, spec))
        rpc.version = load.version.number
        return load

    async def _body(self, rpc: Rpc, held: Held) -> bytes:
        if self._arriving.locked():
            raise OverloadedError("as many requests as --max-requests allows are on their way")
        async with self._arriving:
            body = await rpc.read()
        held.add(len(body))
        return body

    async def _call(self, method: str, rpc: Rpc) -> None:
        started, run_seconds = time.perf_counter(), None
        failure: BaseException | None = None
        try:
            with Held(self._bodies) as held_body, Held(self._caller.answers) as held_answer:
                body = await self._body(rpc, held_body)
                load = self._find(rpc, model_spec_of(method, body))
                codec = GrpcCodec(method, load.model, load.version.number, self._options.tensor_content)
                timeout = min(rpc.seconds_left, self._options.timeout)
                answer = await self._caller.call(load, codec, [body], held_answer, timeout=timeout)
                run_seconds = answer.run_seconds
                await rpc.write(await answer.joined())
        except BaseException as error:
            failure = error
            raise
        finally:
            seconds = time.perf_counter() - started
            self._metrics.observe_call(rpc.model, rpc.version, method, "GRPC", failure, seconds, run_seconds)
            del failure  # its traceback holds this frame, and so the request

    async def _metadata(self, rpc: Rpc) -> None:
        request = await rpc.read_message(messages.GetModelMetadataRequest)
        if set(request.metadata_field) != {_SIGNATURES}:
            raise InputError(f"metadata_field must be {_SIGNATURES!r}, which is the only one.")
        load = self._find(rpc, request.model_spec)
        parsed = load.servable.parsed
        signatures = messages.SignatureDefMap(
            signature_def=dict(parsed.meta_graph.signature_def) if parsed else {}
        )
        packed = {
            "type_url": f"type.googleapis.com/{PACKAGE}.SignatureDefMap",
            "value": signatures.SerializeToString(),
        }
        response = messages.GetModelMetadataResponse(
            model_spec={"name": load.model, "version": {"value": load.version.number}},
            metadata={_SIGNATURES: packed},
        )
        await rpc.write(response.SerializeToString())

    async def _status(self, rpc: Rpc) -> None:
        request = await rpc.read_message(messages.GetModelStatusRequest)
        response = messages.GetModelStatusResponse()
        for version, state, _, error in self._finder.statuses(*self._choice(rpc, request.model_spec)):
            status = {"error_code": code_of_load(error), "error_message": str(error or "")}
            response.model_version_status.add(version=version, state=state.value, status=status)
        await rpc.write(response.SerializeToString())

    async def _reload_config(self, rpc: Rpc) -> None:
        request = await rpc.read_message(messages.ReloadConfigRequest)
        await self._configurator.replace(models_of(request.config))
        await rpc.write(messages.ReloadConfigResponse(status={}).SerializeToString())

    def _health(self, service: str) -> bytes:
        status = "SERVING" if self._manager.is_ready else "NOT_SERVING"
        response = messages.HealthCheckResponse(
            status=status if service in _HEALTH_NAMES else "SERVICE_UNKNOWN"
        )
        return bytes(response.SerializeToString())

    async def _check_health(self, rpc: Rpc) -> None:
        service = (await rpc.read_message(messages.HealthCheckRequest)).service
        if service not in _HEALTH_NAMES:
            raise CheckpointNotFoundError(f"there is no service {service[:200]!r}.")
        await rpc.write(self._health(service))

    async def _watch_health(self, rpc: Rpc) -> None:
        """Ends when the server drains, which would otherwise wait for it."""
        service, sent = (await rpc.read_message(messages.HealthCheckRequest)).service, None
        while (health := self._health(service)) != sent or not self._manager.is_closed:
            if health == sent:
                await self._manager.changed()
            else:
                await rpc.write(sent := health)

"""The methods of TensorFlow Serving's two services, and of the standard health service."""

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
from savedmodel.service.transport.connections import most_connections
from savedmodel.service.transport.grpc.envelope import model_spec_of
from savedmodel.service.transport.grpc.handover import GatewayAccess
from savedmodel.service.transport.grpc.rpc import Method, Rpc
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
_MOST_OTHER_CALLS = 8192  # than those that --max-requests bounds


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
        self._watches = 0
        self.most_calls = min(most_connections(settings), 2 * settings.max_requests + _MOST_OTHER_CALLS)
        """How many may be open at once. Each takes a thread in the gateway, and a descriptor here."""

    def methods(self) -> dict[str, Method]:
        """By path."""
        calls = {name: Method(functools.partial(self._call, method)) for name, method in _CALLS.items()}
        table = {
            f"{PACKAGE}.PredictionService": calls | {"GetModelMetadata": Method(self._metadata)},
            f"{PACKAGE}.ModelService": {
                "GetModelStatus": Method(self._status),
                "HandleReloadConfigRequest": Method(self._reload_config, GatewayAccess.CHANGE),
            },
        }
        if self._options.health_service:
            table["grpc.health.v1.Health"] = {
                "Check": Method(self._check_health, GatewayAccess.PROBE),
                "Watch": Method(self._watch_health, GatewayAccess.PROBE),
            }
        return {f"/{service}/{name}": table[service][name] for service in table for name in table[service]}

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

    async def _call(self, method: str, rpc: Rpc) -> None:
        run_seconds = None
        failure: BaseException | None = None
        try:
            with Held(self._bodies) as held_body, Held(self._caller.answers) as held_answer:
                body = await rpc.read(held_body.resize)
                load = self._find(rpc, model_spec_of(method, body))
                codec = GrpcCodec(method, load.model, load.version.number, self._options.tensor_content)
                timeout = min(rpc.seconds_left, self._options.timeout)
                answer = await self._caller.call(load, codec, body, held_answer, timeout=timeout)
                run_seconds = answer.run_seconds
                await rpc.write(answer.chunks)
        except BaseException as error:
            failure = error
            raise
        finally:
            seconds = time.monotonic() - rpc.call.began
            self._metrics.observe_call(rpc.model, rpc.version, method, "GRPC", failure, seconds, run_seconds)
            del failure  # its traceback holds this frame, and so the request

    async def _metadata(self, rpc: Rpc) -> None:
        request = await rpc.read_message(messages.GetModelMetadataRequest)
        if set(request.metadata_field) != {_SIGNATURES}:
            raise InputError(f"metadata_field must be {_SIGNATURES!r}, which is the only one.")
        load = self._find(rpc, request.model_spec)
        parsed = load.servable.parsed
        signatures = messages.SignatureDefMap()
        if parsed:
            signatures.signature_def.MergeFrom(parsed.meta_graph.signature_def)
        response = messages.GetModelMetadataResponse(
            model_spec={"name": load.model, "version": {"value": load.version.number}}
        )
        packed = response.metadata[_SIGNATURES]  # protobuf 5 takes no dict as a map's value
        packed.type_url = f"type.googleapis.com/{PACKAGE}.SignatureDefMap"
        packed.value = signatures.SerializeToString()
        await rpc.write_message(response)

    async def _status(self, rpc: Rpc) -> None:
        request = await rpc.read_message(messages.GetModelStatusRequest)
        response = messages.GetModelStatusResponse()
        for version, state, _, error, _ in self._finder.statuses(*self._choice(rpc, request.model_spec)):
            status = {"error_code": code_of_load(error), "error_message": str(error or "")}
            response.model_version_status.add(version=version, state=state.value, status=status)
        await rpc.write_message(response)

    async def _reload_config(self, rpc: Rpc) -> None:
        request = await rpc.read_message(messages.ReloadConfigRequest)
        await self._configurator.replace(models_of(request.config))
        await rpc.write_message(messages.ReloadConfigResponse(status={}))

    def _health(self, service: str) -> Message:
        status = "SERVING" if self._manager.is_ready else "NOT_SERVING"
        return messages.HealthCheckResponse(status=status if service in _HEALTH_NAMES else "SERVICE_UNKNOWN")

    async def _check_health(self, rpc: Rpc) -> None:
        service = (await rpc.read_message(messages.HealthCheckRequest)).service
        if service not in _HEALTH_NAMES:
            raise CheckpointNotFoundError(f"there is no service {service[:200]!r}.")
        await rpc.write_message(self._health(service))

    async def _watch_health(self, rpc: Rpc) -> None:
        """Ends when the server drains, which would otherwise wait for it."""
        service, sent = (await rpc.read_message(messages.HealthCheckRequest)).service, None
        if self._watches >= self.most_calls // 2:  # they need no token, and would keep out every other call
            raise OverloadedError(f"{self._watches} clients are watching its health")
        self._watches += 1
        try:
            while (health := self._health(service)) != sent or not self._manager.is_closed:
                if health == sent:
                    await self._manager.changed()
                else:
                    await rpc.write_message(sent := health, is_last=False)
        finally:
            self._watches -= 1

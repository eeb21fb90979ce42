"""From config files and flags to settings."""

import math

import pytest

from formats import CheckpointError
from savedmodel.protocol import messages
from savedmodel.service.config import server
from savedmodel.service.config.flags import apply_flags
from savedmodel.service.config.models import parse_models
from savedmodel.service.config.text import ConfigError
from savedmodel.service.settings import Batching, ModelConfig, Retries, Settings, VersionPolicy
from savedmodel.service.versions.warm_up import read_calls
from tests.savedmodel.service.drop_in.harness import tfrecords

CONFIG = """# As deployments write it: with colons, commas and either kind of quote.
model_config_list: {
  config: { name: 'old', base_path: '/models/old/', model_type: TENSORFLOW },
  config { name: "two" base_path: "s3://bucket/two" model_version_policy { latest { num_versions: 2 } } }
  config { name: "all" base_path: "/models/all" model_version_policy: { all: {} } }
  config {
    name: "café"
    base_path: "/models/canary"
    model_platform: "tensorflow"
    model_version_policy { specific { versions: 7 versions: 9223372036854775807 } }
    version_labels { key: "stable" value: 7 }
  }
}
"""


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8")])
def test_a_model_config(newline, encoding):
    data = CONFIG.replace("\n", newline).encode(encoding)
    assert parse_models(data, "models.config") == {
        "old": ModelConfig("/models/old"),
        "two": ModelConfig("s3://bucket/two", VersionPolicy(2)),
        "all": ModelConfig("/models/all", VersionPolicy(math.inf)),
        "café": ModelConfig("/models/canary", VersionPolicy.specific([7, 2**63 - 1]), {"stable": 7}),
    }


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"two"', '"all"', "listed twice"),
        ("name: 'old',", "", "no name"),
        ("/models/all", "models/all", "absolute"),
        ("s3:", "gopher:", "gopher"),
        ('"tensorflow"', '"torch"', "torch"),
        ("versions: 7 versions: 9223372036854775807", "", "must list versions"),
        ("num_versions", "num_version", "4:.*num_version"),
    ],
)
def test_a_bad_model_config_names_the_file_and_the_cause(old, new, cause):
    with pytest.raises(ConfigError, match=f"models.config: .*{cause}"):
        parse_models(CONFIG.replace(old, new).encode(), "models.config")


def test_a_model_config_that_is_half_written_or_not_utf8_is_refused():
    whole = CONFIG.encode().rstrip()
    for data in [whole[:end] for end in range(len(whole))] + [CONFIG.encode("utf-16")]:
        with pytest.raises(ConfigError):
            parse_models(data, "models.config")


def flags(*arguments):
    return apply_flags(["--model_base_path=/models/m", *arguments], Settings())


def test_the_default_flags():
    chosen = flags()
    assert (chosen.grpc.port, chosen.port, chosen.host) == (8500, None, "127.0.0.1")
    assert (chosen.models, chosen.tags) == ({"default": ModelConfig("/models/m")}, ["serve"])
    assert (chosen.poll, chosen.config_poll, chosen.timeout, chosen.grpc.timeout) == (
        1,
        math.inf,
        30,
        math.inf,
    )
    assert (chosen.retries, chosen.warmup_iterations) == (Retries(count=5, seconds=60), 1)
    assert not (chosen.batching or chosen.grpc.health_service or chosen.monitoring_path)


def test_flags_repeat_and_zero_means_never(tmp_path):
    (tmp_path / "config").write_text(CONFIG)
    chosen = flags(
        *("--port=1", "--port", "2", "--rest_api_port=3", "--rest_api_timeout_in_ms=0"),
        *("--file_system_poll_wait_seconds=0", "--enable_model_warmup=false", "--enable_batching"),
        "--grpc_channel_arguments=grpc.max_connection_age_ms=2000,grpc.lb_policy_name=round_robin",
        f"--model_config_file={tmp_path / 'config'}",
    )
    assert (chosen.grpc.port, chosen.port, chosen.timeout, chosen.poll) == (2, 3, math.inf, math.inf)
    assert (chosen.warmup_iterations, chosen.batching.size) == (0, 1000)
    assert list(chosen.grpc.channel_arguments.values()) == [2000, "round_robin"]
    assert list(chosen.models) == ["old", "two", "all", "café"]


def test_unknown_flags_and_tuning_are_logged_and_ignored(caplog):
    ignored = ["--colour=red", "--tensorflow_intra_op_parallelism=4", "--enable_profiler"]
    assert flags(*ignored, "--use_alts_credentials=false") == flags()
    unknown, tuning = caplog.messages
    assert "--colour=red" in unknown and "--enable_profiler, --tensorflow_intra_op_parallelism" in tuning


@pytest.mark.parametrize(
    "flag",
    [
        "--use_alts_credentials",
        "--prefer_tflite_model=true",
        "--mixed_precision=bfloat16",
        "--batching_parameters_file=/batching.config",
        "--ssl_config_fil=/ssl.config",
        "--port=0",
        "--port=http",
        "--port=65536",
        "--rest_api_port=8500",
        "--enable_batching=maybe",
        "--grpc_channel_arguments=grpc.so_reuseport",
        "--grpc_channel_arguments=grpc.max_receive_message_length=4294967296",
        "--model_base_path=",
    ],
)
def test_a_bad_flag_is_refused_by_name(flag):
    with pytest.raises(ConfigError, match=flag.partition("=")[0]):
        flags(flag)


def test_batching_monitoring_and_tls_files(tmp_path):
    def read(reader, text):
        (tmp_path / "file").write_text(text)
        return reader(str(tmp_path / "file"))

    batching = (
        "max_batch_size { value: 8 } batch_timeout_micros { value: 500 } num_batch_threads { value: 3 } "
    )
    assert read(server.read_batching, batching + "allowed_batch_sizes: [4, 8]") == (
        Batching(size=8, wait=0.0005, allowed_sizes=(4, 8), max_queued=10),
        3,
    )
    assert read(server.read_batching, "pad_variable_length_inputs: true")[0].pads
    for text in (batching + "allowed_batch_sizes: 4", "max_batch_size { value: 0 }"):
        with pytest.raises(ConfigError, match="batch_size"):
            read(server.read_batching, text)
    monitoring = {"": None, "enable: true": "/monitoring/prometheus/metrics", 'enable: true path: "/m"': "/m"}
    for text, path in monitoring.items():
        assert read(server.read_monitoring_path, f"prometheus_config {{ {text} }}") == path
    with pytest.raises(ConfigError, match="server_key must hold PEM"):
        read(server.read_tls, 'server_key: "/etc/server.key"')
    with pytest.raises(ConfigError, match="line 1") as raised:
        read(server.read_tls, 'server_kee: "secret"')
    assert "secret" not in str(raised.value)


def test_warm_up_records_are_checked_and_limited():
    record = messages.PredictionLog(regress_log={"request": b"body"}).SerializeToString()
    assert read_calls(tfrecords([record] * 1000)) == [("regress", b"body")] * 1000
    whole = tfrecords([record])
    damaged = [whole[:end] for end in range(1, len(whole))]
    damaged += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for data in [*damaged, tfrecords([record] * 1001), tfrecords([b""]), tfrecords([b"\xff"])]:
        with pytest.raises(CheckpointError, match="warm-up record"):
            read_calls(data)

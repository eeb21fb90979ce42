"""The messages of TensorFlow Serving's gRPC services, config files and warm-up records.

Only a field's number and type go over the wire, so a nested message is an ordinary one here, and an
Example that is only passed on is bytes. Text format has no way to carry an unknown field, so the
config messages name even the fields that have no effect.
"""

import formats.protos.saved_model  # noqa: F401 (defines the messages that these contain)
from formats.protos.schema import define
from savedmodel.protocol.status import CODES

PACKAGE = "tensorflow.serving"

_classes = define(
    "serving_config",
    {
        "Int64Value": [("value", 1, "int64")],
        "StringValue": [("value", 1, "string")],
        "BoolValue": [("value", 1, "bool")],
        "LatestVersions": [("num_versions", 1, "uint32")],
        "AllVersions": [],
        "SpecificVersions": [("versions", 1, "int64[]")],
        "ServableVersionPolicy": [
            ("latest", 100, "LatestVersions", "choice"),
            ("all", 101, "AllVersions", "choice"),
            ("specific", 102, "SpecificVersions", "choice"),
        ],
        "LogCollectorConfig": [("type", 1, "string"), ("filename_prefix", 2, "string")],
        "SamplingConfig": [("sampling_rate", 1, "double"), ("attributes", 2, "int32")],
        "LoggingConfig": [
            ("log_collector_config", 1, "LogCollectorConfig"),
            ("sampling_config", 2, "SamplingConfig"),
        ],
        "ModelConfig": [
            ("name", 1, "string"),
            ("base_path", 2, "string"),
            ("model_type", 3, "ModelType"),
            ("model_platform", 4, "string"),
            ("logging_config", 6, "LoggingConfig"),
            ("model_version_policy", 7, "ServableVersionPolicy"),
            ("version_labels", 8, "string->int64"),
        ],
        "ModelConfigList": [("config", 1, "ModelConfig[]")],
        "ModelServerConfig": [("model_config_list", 1, "ModelConfigList")],
        "BatchingParameters": [
            ("max_batch_size", 1, "Int64Value"),
            ("batch_timeout_micros", 2, "Int64Value"),
            ("max_enqueued_batches", 3, "Int64Value"),
            ("num_batch_threads", 4, "Int64Value"),
            ("thread_pool_name", 5, "StringValue"),
            ("allowed_batch_sizes", 6, "int64[]"),
            ("pad_variable_length_inputs", 7, "bool"),
            ("enable_large_batch_splitting", 8, "BoolValue"),
            ("max_execution_batch_size", 9, "Int64Value"),
        ],
        "PrometheusConfig": [("enable", 1, "bool"), ("path", 2, "string")],
        "MonitoringConfig": [("prometheus_config", 1, "PrometheusConfig")],
        "SSLConfig": [
            ("server_key", 1, "string"),
            ("server_cert", 2, "string"),
            ("custom_ca", 3, "string"),
            ("client_verify", 4, "bool"),
        ],
    },
    enums={"ModelType": {"MODEL_TYPE_UNSPECIFIED": 0, "TENSORFLOW": 1, "OTHER": 2}},
    package=PACKAGE,
)
_classes |= define(
    "prediction_service",
    {
        "ModelSpec": [
            ("name", 1, "string"),
            ("version", 2, "Int64Value", "choice"),
            ("version_label", 4, "string", "choice"),
            ("signature_name", 3, "string"),
        ],
        "PredictRequest": [
            ("model_spec", 1, "ModelSpec"),
            ("inputs", 2, "string->tensorflow.TensorProto"),
            ("output_filter", 3, "string[]"),
        ],
        "PredictResponse": [("outputs", 1, "string->tensorflow.TensorProto"), ("model_spec", 2, "ModelSpec")],
        # A TensorProto's lists of floats. On the wire they are the values' own bytes, so these skip Python.
        "FloatLists": [
            ("float_val", 5, "bytes"),
            ("double_val", 6, "bytes"),
            ("scomplex_val", 9, "bytes"),
            ("dcomplex_val", 12, "bytes"),
        ],
        "ExampleList": [("examples", 1, "bytes[]"), ("context", 2, "bytes")],
        "Input": [
            ("example_list", 1, "ExampleList", "kind"),
            ("example_list_with_context", 2, "ExampleList", "kind"),
        ],
        # Classify's and Regress's requests are alike.
        "ExamplesRequest": [("model_spec", 1, "ModelSpec"), ("input", 2, "Input")],
        "Class": [("label", 1, "bytes"), ("score", 2, "float")],
        "Classifications": [("classes", 1, "Class[]")],
        "ClassificationResult": [("classifications", 1, "Classifications[]")],
        "ClassificationResponse": [("result", 1, "ClassificationResult"), ("model_spec", 2, "ModelSpec")],
        "Regression": [("value", 1, "float")],
        "RegressionResult": [("regressions", 1, "Regression[]")],
        "RegressionResponse": [("result", 1, "RegressionResult"), ("model_spec", 2, "ModelSpec")],
        "InferenceTask": [("model_spec", 1, "ModelSpec"), ("method_name", 2, "string")],
        "InferenceResult": [
            ("model_spec", 1, "ModelSpec"),
            ("classification_result", 2, "ClassificationResult", "result"),
            ("regression_result", 3, "RegressionResult", "result"),
        ],
        "MultiInferenceRequest": [("tasks", 1, "InferenceTask[]"), ("input", 2, "Input")],
        "MultiInferenceResponse": [("results", 1, "InferenceResult[]")],
        "SignatureDefMap": [("signature_def", 1, "string->tensorflow.SignatureDef")],
        "GetModelMetadataRequest": [("model_spec", 1, "ModelSpec"), ("metadata_field", 2, "string[]")],
        "GetModelMetadataResponse": [
            ("model_spec", 1, "ModelSpec"),
            ("metadata", 2, "string->google.protobuf.Any"),
        ],
        "LoggedCall": [("request", 1, "bytes")],
        "PredictionLog": [
            ("classify_log", 2, "LoggedCall", "kind"),
            ("regress_log", 3, "LoggedCall", "kind"),
            ("multi_inference_log", 4, "LoggedCall", "kind"),
            ("predict_log", 6, "LoggedCall", "kind"),
        ],
    },
    package=PACKAGE,
)
# The values of two enums in one package may not share a name, as UNKNOWN would.
define("codes", {}, enums={"Code": {name: n for n, name in enumerate(CODES)}}, package="tensorflow.error")
_classes |= define(
    "model_service",
    {
        "StatusProto": [("error_code", 1, "tensorflow.error.Code"), ("error_message", 2, "string")],
        "ModelVersionStatus": [("version", 1, "int64"), ("state", 2, "State"), ("status", 3, "StatusProto")],
        "GetModelStatusRequest": [("model_spec", 1, "ModelSpec")],
        "GetModelStatusResponse": [("model_version_status", 1, "ModelVersionStatus[]")],
        "ReloadConfigRequest": [("config", 1, "ModelServerConfig")],
        "ReloadConfigResponse": [("status", 1, "StatusProto")],
    },
    enums={"State": {"UNKNOWN": 0, "START": 10, "LOADING": 20, "AVAILABLE": 30, "UNLOADING": 40, "END": 50}},
    package=PACKAGE,
)
_classes |= define(
    "health",
    {
        "HealthCheckRequest": [("service", 1, "string")],
        "HealthCheckResponse": [("status", 1, "ServingStatus")],
    },
    enums={"ServingStatus": {"UNKNOWN": 0, "SERVING": 1, "NOT_SERVING": 2, "SERVICE_UNKNOWN": 3}},
    package="grpc.health.v1",
)

BatchingParameters = _classes["BatchingParameters"]
ClassificationResponse = _classes["ClassificationResponse"]
ExamplesRequest = _classes["ExamplesRequest"]
FloatLists = _classes["FloatLists"]
GetModelMetadataRequest = _classes["GetModelMetadataRequest"]
GetModelMetadataResponse = _classes["GetModelMetadataResponse"]
GetModelStatusRequest = _classes["GetModelStatusRequest"]
GetModelStatusResponse = _classes["GetModelStatusResponse"]
HealthCheckRequest = _classes["HealthCheckRequest"]
HealthCheckResponse = _classes["HealthCheckResponse"]
InferenceTask = _classes["InferenceTask"]
ModelServerConfig = _classes["ModelServerConfig"]
ModelSpec = _classes["ModelSpec"]
MonitoringConfig = _classes["MonitoringConfig"]
MultiInferenceRequest = _classes["MultiInferenceRequest"]
MultiInferenceResponse = _classes["MultiInferenceResponse"]
PredictionLog = _classes["PredictionLog"]
PredictRequest = _classes["PredictRequest"]
PredictResponse = _classes["PredictResponse"]
RegressionResponse = _classes["RegressionResponse"]
ReloadConfigRequest = _classes["ReloadConfigRequest"]
ReloadConfigResponse = _classes["ReloadConfigResponse"]
SignatureDefMap = _classes["SignatureDefMap"]
SSLConfig = _classes["SSLConfig"]

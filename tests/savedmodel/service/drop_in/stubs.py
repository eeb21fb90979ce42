"""Clients over the real `tensorflow-serving-api` stubs. They import TensorFlow: pass them to the oracle."""

import grpc

from tests.savedmodel.service.drop_in.harness import config_text, entry, steady_load
from tests.savedmodel.service.harness import PATIENCE


def _channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def _predict_request(model, signature, inputs, **choice):
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2

    return predict_pb2.PredictRequest(
        model_spec={"name": model, "signature_name": signature, **choice},
        inputs={key: tf.make_tensor_proto(value) for key, value in inputs.items()},
    )


def predict(address, model, calls):
    """The results of (signature key, inputs) calls."""
    import tensorflow as tf
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    with _channel(address) as channel:
        answers = [
            PredictionServiceStub(channel).Predict(_predict_request(model, *call), PATIENCE) for call in calls
        ]
    return [{key: tf.make_ndarray(tensor) for key, tensor in each.outputs.items()} for each in answers]


def infer(address, model, examples, classify, regress):
    """The labels, scores and values for serialized examples, which MultiInference must also give."""
    import tensorflow as tf
    from tensorflow_serving.apis import classification_pb2, inference_pb2, regression_pb2
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    given = {"example_list": {"examples": list(map(tf.train.Example.FromString, examples))}}
    tasks = [
        {
            "model_spec": {"name": model, "signature_name": signature},
            "method_name": f"tensorflow/serving/{method}",
        }
        for method, signature in (("classify", classify), ("regress", regress))
    ]
    with _channel(address) as channel:
        stub = PredictionServiceStub(channel)
        first = stub.Classify(
            classification_pb2.ClassificationRequest(model_spec=tasks[0]["model_spec"], input=given)
        )
        second = stub.Regress(
            regression_pb2.RegressionRequest(model_spec=tasks[1]["model_spec"], input=given)
        )
        both = stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=tasks, input=given)).results
    assert (both[0].classification_result, both[1].regression_result) == (first.result, second.result)
    assert (both[0].model_spec, both[1].model_spec) == (first.model_spec, second.model_spec)
    scores = [[each.score for each in row.classes] for row in first.result.classifications]
    labels = [[each.label.encode() for each in row.classes] for row in first.result.classifications]
    return labels, scores, [each.value for each in second.result.regressions]


def has_its_signatures(address, model, path):
    """Whether the metadata is exactly what the SavedModel declares."""
    from tensorflow.python.saved_model.loader_impl import parse_saved_model
    from tensorflow_serving.apis import get_model_metadata_pb2 as metadata
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    request = metadata.GetModelMetadataRequest(model_spec={"name": model}, metadata_field=["signature_def"])
    with _channel(address) as channel:
        response = PredictionServiceStub(channel).GetModelMetadata(request, PATIENCE)
    found = metadata.SignatureDefMap()
    assert response.metadata["signature_def"].Unpack(found)
    return dict(found.signature_def) == dict(parse_saved_model(str(path)).meta_graphs[0].signature_def)


def write_warmup(path, model, inputs):
    import tensorflow as tf
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    example = {"features": {"feature": {"x": {"float_list": {"value": [1]}}}}}
    given = {"example_list": {"examples": [example]}}
    regress, classify = (
        {"name": model, "signature_name": f"{each}_x_to_y"} for each in ("regress", "classify")
    )
    task = {"model_spec": regress, "method_name": "tensorflow/serving/regress"}
    logs = [
        PredictionLog(predict_log={"request": _predict_request(model, "", inputs)}),
        PredictionLog(regress_log={"request": {"model_spec": regress, "input": given}}),
        PredictionLog(classify_log={"request": {"model_spec": classify, "input": given}}),
        PredictionLog(multi_inference_log={"request": {"tasks": [task], "input": given}}),
    ]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for each in logs:
            writer.write(each.SerializeToString())


def promote_under_load(address, root, model, inputs):
    """Takes version 2 from nothing to stable. Returns the (version, y) pairs that `stable` gave meanwhile."""
    from google.protobuf import text_format
    from tensorflow_serving.apis import get_model_status_pb2 as status
    from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest
    from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    def change(versions, **labels):
        request = ReloadConfigRequest()
        text_format.Parse(config_text(entry(root, model, versions, **labels)), request.config)
        assert models.HandleReloadConfigRequest(request, PATIENCE).status.error_code == 0
        found = models.GetModelStatus(status.GetModelStatusRequest(model_spec={"name": model}), PATIENCE)
        available = status.ModelVersionStatus.AVAILABLE
        assert {each.version for each in found.model_version_status if each.state == available} == set(
            versions
        )

    def ask(label="stable"):
        response = predictions.Predict(_predict_request(model, "", inputs, version_label=label), PATIENCE)
        return response.model_spec.version.value, *response.outputs["y"].float_val

    with _channel(address) as channel:
        models, predictions = ModelServiceStub(channel), PredictionServiceStub(channel)
        with steady_load(ask, ask, ask) as seen:
            change([1, 2], stable=1)
            change([1, 2], stable=1, canary=2)
            assert ask("canary")[0] == 2
            change([2], stable=2)
    return seen

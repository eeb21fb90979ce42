"""ONNX models, whose initializers lie inside a protocol buffer or in files beside it."""

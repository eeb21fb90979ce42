"""Reads TensorFlow Serving's config files, which are protobuf messages in text format, into settings."""

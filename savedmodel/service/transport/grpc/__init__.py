"""TensorFlow Serving's gRPC services. `server` listens and answers; `services` has the methods."""

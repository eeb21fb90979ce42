"""TFLite models, whose constants and variables' initial values are buffers in a FlatBuffers file."""

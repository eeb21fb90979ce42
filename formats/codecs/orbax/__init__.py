"""Orbax checkpoints. TensorStore decodes their bytes, all of which are read through our own storage."""

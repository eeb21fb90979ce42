"""Ops on sparse and ragged tensors, and on sets."""

"""Specs, nested structures and the object graph: plain descriptions that run nothing."""

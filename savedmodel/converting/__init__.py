"""Writes one checkpoint from others, as a stream: choose, plan, refuse what would be lost, write."""

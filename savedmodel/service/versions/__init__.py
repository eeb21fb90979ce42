"""Finds a model's versions, loads and checks them, and decides which are live."""

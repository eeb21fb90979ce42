"""Modules, variables and functions, whether they were declared in Python or loaded from a file."""

"""Turns a request into a call of a signature, and its results into an answer."""

"""Turns a request's bytes into a call of a signature, and its results into an answer.

`pool` is the entry. It runs in the front process, and hands each request to one of the `workers`, where a
`codec` decodes it, `batching` and `signatures` run it, and the codec encodes the answer.
"""

"""Runs TensorFlow graphs.

`body` orders nodes and `effects` finds what they touch. `compiling` makes an executable of them, and
`executor` runs it. `state` has the ops of variables and lookup tables. `program` ties these together.
"""

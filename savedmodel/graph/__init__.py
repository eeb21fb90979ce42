"""Runs TensorFlow graphs.

`body` orders nodes and `effects` finds what they touch. `plan` turns them into operations, which `derived`
and `fusion` optimize and `layout` makes into a plan for `executor`. `program` ties these together.
"""

"""Turns a body into an executable.

`compiler` lists its operations, with `branches`, `loops` and `control` for control flow. `derived` and
`fusion` optimize that list, and `layout` makes the executable.
"""

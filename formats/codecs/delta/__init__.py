"""A checkpoint that stores only how it differs from another. docs/deltas.md describes the file."""

"""Ops on strings: cutting, matching, hashing, Unicode and printing."""

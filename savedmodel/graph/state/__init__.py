"""The ops that read or write a variable or a lookup table."""

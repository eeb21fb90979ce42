"""`uncompiled_name`."""


def uncompiled_name(name: str) -> str:
    """`torch.compile` adds a level to the names in a module, or in the parts of one that it wraps."""
    return name.replace("_orig_mod.", "")

"""Object-based checkpoints, and restoring a module from one."""

"""What the front's child processes have in common. `child` starts one, and `channel` carries its messages."""

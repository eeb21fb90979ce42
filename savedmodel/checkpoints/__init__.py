"""Object-based checkpoints: their objects and tables, and the names that those give to variables."""

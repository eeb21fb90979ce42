"""From a path as people give it to the file that describes a checkpoint."""

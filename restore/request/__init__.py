"""What a restore is asked for, checked whole against the index before anything is read."""

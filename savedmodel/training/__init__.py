"""`CheckpointManager`, and the training states that it saves and resumes."""

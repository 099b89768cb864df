"""The client's side of file ops: issuing them, showing their progress, and checkpoints."""

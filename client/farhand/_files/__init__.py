"""The client's side of file ops: loading, saving, their progress, and checkpoints."""

"""What all of the client stands on, and which knows nothing of tensors."""

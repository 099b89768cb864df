"""The worker's side of moving tensors, to and from clients and peers."""

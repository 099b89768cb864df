"""The worker daemon: it holds tensors for client sessions and runs their ops."""

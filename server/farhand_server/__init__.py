"""The worker daemon: it holds tensors for client sessions and runs their ops."""

import farhand_core  # noqa: F401 - it sets gRPC up, so it loads first

"""The coordination service and its agent."""

import farhand_core  # noqa: F401 - it sets gRPC up, so it loads first

"""The worker as callers see it: its state, and the gRPC calls that reach it."""

"""The coordinator's decisions: events and a clock value in, instructions out, and no I/O."""

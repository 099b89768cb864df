"""A worker's share of its machine: devices and their memory."""

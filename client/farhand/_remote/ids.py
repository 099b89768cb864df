"""Numbers for tensors, templates and requests."""

import itertools

new_id = itertools.count(1).__next__
"""Unique in this process, so a failure keeps its identity as it spreads between workers."""

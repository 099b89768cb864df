"""Outliving a worker. `planner` decides, and `driver` does what it says."""

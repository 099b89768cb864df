"""Measurements that only Farhand has, for the goals that compare it with itself or with a limit.

Each module has a `measure(effort)` that returns figures by name.
"""

# How many rounds each is worth.
CHECKS = {
    "moves": 3,
    "copies": 3,
    "encryption": 3,
    "updates": 3,
    "loops": 3,
    "transforms": 3,
    "busy": 1,
    "service": 1,
    "sharing": 1,
    "metrics": 1,
    "writes": 1,
    "kernels": 1,
    "training": 1,
    "generation": 1,
    "spilling": 1,
    "beyond_memory": 1,
    "climate": 1,
    "recovery": 1,
    "pause": 1,
    "parallel": 1,
    "traffic": 1,
    "scaling": 1,
    "agents": 1,
}

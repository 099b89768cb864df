"""Farhand beside its peers, in one run. `python -m benchmarks --help` says how to run them.

| Module | What it holds |
|---|---|
| `workloads` | The work that is timed, written once for all systems |
| `peers` | How each system does that work |
| `arrays` | Whole array programs, and the systems that run them |
| `checks` | Measurements that only Farhand has |
| `schedule`, `turn` | Who runs when, each in a process of its own |
| `goals` | The targets |
| `results`, `report`, `chart` | The raw figures, the tables and the chart |
"""

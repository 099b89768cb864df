"""One array across many workers: layouts, the plans that ops become, and `Mesh`."""

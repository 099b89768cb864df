"""How ops run on a mesh where their labels are not enough. Importing this registers them all."""

from farhand._sharding.algorithms import (  # noqa: F401
    creation,
    directions,
    draws,
    fourier,
    halos,
    indexing,
    joins,
    masks,
    means,
    products,
    reshapes,
    scans,
    sets,
    skinny,
    sorts,
    statistics,
    systems,
    variables,
    views,
    writes,
)

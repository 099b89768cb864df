"""Teaches pandas and xarray the few steps at which they have no protocol for another's array."""

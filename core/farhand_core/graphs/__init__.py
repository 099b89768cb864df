"""Graphs of ops: their form, their checks, their optimiser, and running one on a device."""

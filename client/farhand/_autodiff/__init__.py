"""Derivatives: tapes and accumulators, which are interpreters over the ops' own rules."""

"""Running functions on whichever worker is free."""

"""Public names, until the package root lists them."""

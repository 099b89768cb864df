"""Functions that make functions: `vmap`, `scan`, `jacobian` and `hessian`."""

"""What ops are made of: their definition, their plans, and what their rules and kernels share."""

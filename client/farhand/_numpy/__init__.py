"""What happens when a NumPy function is called on a tensor. Loaded at the first such call."""

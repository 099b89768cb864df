"""What `farhand.optim` offers beside its optimisers."""

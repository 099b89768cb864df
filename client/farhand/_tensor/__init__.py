"""`Tensor` and `Variable`: arrays with views and writes, over handles that never change."""

"""Clusters as people and launchers describe them."""

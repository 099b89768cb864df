"""The public names for running on other people's clusters."""

from farhand._ray_cluster import RayCluster

__all__ = ["RayCluster"]

"""Real clusters for tests, and ways to harm them. pytest finds the fixtures by itself."""

from farhand.testing._checks import no_leaked_names, raise_unread, wait_until
from farhand.testing._cluster import Cluster

__all__ = ["Cluster", "no_leaked_names", "raise_unread", "wait_until"]

# For a project that turns off pytest's search for plugins, and names this module instead.
pytest_plugins = ["farhand_pytest"]

"""The entry for launchers, which skips the command line's imports."""

from farhand_coordination.daemon import CoordinatorConfig, serve
from farhand_core import lifetime

if __name__ == "__main__":
    lifetime.serve_for_launcher(CoordinatorConfig, serve)

"""The entry for launchers, which skips the command line's imports."""

from farhand_core import lifetime
from farhand_server.config import WorkerConfig
from farhand_server.daemon import serve

if __name__ == "__main__":
    lifetime.serve_for_launcher(WorkerConfig, serve)

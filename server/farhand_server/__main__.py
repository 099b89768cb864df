"""The entry for launchers, which skips the command line's imports."""

import gc

if __name__ == "__main__":
    # Imports make no garbage, and looking for it would take a tenth of the start.
    gc.disable()
    from farhand_core.daemon import lifetime
    from farhand_server.config import WorkerConfig
    from farhand_server.daemon import serve

    gc.freeze()
    gc.enable()
    lifetime.serve_for_launcher(WorkerConfig, serve)

"""The entry for launchers, which skips the command line's imports."""

import gc

if __name__ == "__main__":
    # Imports make no garbage, and looking for it would take a tenth of the start.
    gc.disable()
    from farhand_coordination.config import CoordinatorConfig
    from farhand_coordination.daemon import serve
    from farhand_core.daemon import lifetime

    gc.freeze()
    gc.enable()
    lifetime.serve_for_launcher(CoordinatorConfig, serve)

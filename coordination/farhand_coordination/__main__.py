"""The entry for launchers, which skips the command line's imports.

It reads the fields of a `CoordinatorConfig` as one line of JSON, prints the bound address when it
is ready, and ends when its standard input closes.
"""

from __future__ import annotations

import json
import os
import sys


def main() -> None:
    # gRPC reads this as it loads, and would otherwise log every failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from farhand_coordination.daemon import CoordinatorConfig, serve
    from farhand_core import lifetime
    from farhand_core.errors import FarhandError
    from farhand_core.tls import TLS

    try:
        fields = dict(json.loads(sys.stdin.readline()))
        for name in ("tls", "store_tls"):
            if fields.get(name) is not None:
                fields[name] = TLS(**fields[name])
        config = CoordinatorConfig(**fields)
    except (ValueError, TypeError) as error:
        sys.exit(f"the coordinator's configuration is not valid: {error}")
    lifetime.end_with_parent()
    try:
        serve(config, lambda address: print(address, flush=True))
    except FarhandError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

"""What clients and daemons share: names, dtypes, errors, ops and transport."""

import os

# gRPC reads this as it loads. Left alone, it logs every broken connection and every fork, all of
# which Farhand either mends or reports as an error.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# And this. gRPC would restart itself in each forked child, which can crash one that never uses it.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

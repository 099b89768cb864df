"""Having a worker free a session that this process has given up for lost.

The worker may only be frozen or cut off, and would keep the tensors for all of the lease.
"""

from __future__ import annotations

import time
from typing import Any

import grpc

from farhand_core.net import transport
from farhand_core.net.stream import Break
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb

RUN = "/farhand.v1.Worker/Run"

_PAUSE_SECONDS = 0.1


def say(route: Route, attach: pb.Attach) -> bool:
    """Tries once to end the session. Tells whether the worker is now without it."""
    batches = [pb.Batch(attach=attach), pb.Batch(close=True)]
    try:
        run: Any = route.channel.stream_stream(RUN, pb.Batch.SerializeToString)
        list(run(iter(batches), metadata=route.metadata))
    except grpc.RpcError as error:
        return transport.classify(error) is Break.REFUSED or not transport.is_transient(error)
    except ValueError:  # the channel is closed, so there is no more to be done
        pass
    return True


def insist(route: Route, attach: pb.Attach) -> None:
    """Tries until that works, the lease has run out anyway, or `route` is closed."""
    deadline = time.monotonic() + attach.keep_alive_secs
    while not say(route, attach) and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)

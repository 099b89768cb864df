"""A cut copies what is spilled without bringing it all into memory."""

import re
from pathlib import Path

import farhand as fh
from tests.recovery.support import cut
from tests.support import W0

MIB = 1 << 20


def test_a_cut_keeps_to_the_memory_limit():
    with fh.LocalCluster(1, memory_limit=32 * MIB) as cluster, fh.connect(cluster) as session:

        def peak():
            status = Path(f"/proc/{cluster.pid(W0)}/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])

        start = peak()
        tensors = [fh.full(MIB, float(i), device=W0) for i in range(20)]
        cut(session)
        assert session.stats(W0).spilled_bytes >= 120 * MIB
        assert peak() - start < 100 * MIB
        assert [float(x[-1]) for x in tensors] == list(range(20))

"""Reading an array out of another process on this machine."""

import os

import numpy as np
import pytest

import farhand as fh
from farhand_core.transfer import loans
from tests.support import W0

pytestmark = pytest.mark.skipif(not loans.IS_SUPPORTED, reason="needs Linux")

SEAL = bytes(range(loans.SEAL_BYTES))
CUBE = np.arange(3 * 700 * 600).reshape(3, 700, 600)


@pytest.mark.parametrize(
    "array",
    [CUBE, CUBE[1], CUBE[..., 7:400], CUBE[:, 5:9], CUBE[1, ::-2], CUBE[:1, :, None, :300]],
    ids=lambda array: str(array.shape),
)
def test_any_range_of_evenly_spaced_rows(array):
    whole = array.tobytes()
    with loans.lend(array, SEAL) as loan:
        for start, end in [(0, len(whole)), (3, 11), (len(whole) // 3 + 1, len(whole) - 1)]:
            target = bytearray(end - start)
            loans.read(loan, SEAL, start, memoryview(target))
            assert target == whole[start:end]


def test_scattered_bytes_are_not_lent():
    for array in (CUBE.T, CUBE[..., :9], CUBE[:, :9, :400], CUBE.astype(">i8")):
        with loans.lend(array, SEAL) as loan:
            assert loan is None


def test_nothing_is_taken_from_a_loan_that_has_ended():
    with loans.lend(CUBE, SEAL) as loan:
        assert loan.pid == os.getpid()
        assert not loans.is_open(loan, SEAL)  # a process holds its own seal, which proves nothing
    with pytest.raises(OSError, match="let go"):
        loans.read(loan, SEAL, 0, memoryview(bytearray(8)))


def test_the_socket_serves_where_the_system_refuses(cluster, monkeypatch):
    calls = []
    monkeypatch.setattr(loans, "_read_from", lambda *arguments: calls.append(arguments) or -1)
    with fh.connect(cluster) as session:
        x = fh.asarray(CUBE[0], device=W0)
        before = session.stats(W0).bytes_to_clients
        for _ in range(2):
            assert np.array_equal(x.numpy(), CUBE[0])
        assert session.stats(W0).bytes_to_clients - before == 2 * x.nbytes
    assert len(calls) == 1

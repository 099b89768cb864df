"""Several clients on one worker: their limits, who is to blame, and `farhand sessions`."""

import getpass
import json
import logging
import os

import pytest

import farhand as fh
from farhand import errors
from farhand_core.daemon.sparing import Sparing
from farhand_core.net.auth import new_token
from tests.commands import Background, error_of, run
from tests.faults.rig import SHORT, TOKEN
from tests.support import W0, W1, wait_until

MIB = 1 << 20


def taking(mebibytes, device=W0):
    x = fh.ones(int(mebibytes * MIB), dtype=fh.uint8, device=device)
    x.handle.wait()
    return x


def id_of(session):
    return session._connections._identity.id


@pytest.mark.parametrize("size", [16, 1 / 16])
def test_a_session_gets_its_ration_and_no_more(shared, session, size):
    held = [fh.ones(int(size * MIB), dtype=fh.uint8, device=W0) for _ in range(int(48 / size))]
    session.sync()
    with pytest.raises(errors.OutOfMemoryError, match="--session-memory-limit"):
        taking(size)
    with shared.connect():
        taking(8)
    held.pop()
    taking(size)


def test_running_out_of_memory_names_who_has_it(shared, session):
    held = taking(30)
    with shared.connect() as publisher:
        publisher.publish("big", taking(20))
    shared.connect()
    with pytest.raises(errors.OutOfMemoryError) as caught:
        taking(20)
    assert f"30.0 MiB by session {id_of(session)} of {getpass.getuser()}" in str(caught.value)
    assert "20.0 MiB by the published data 'big'" in str(caught.value)
    del held


def test_sessions_lists_who_holds_what_and_frees_it(shared, session, gate):
    def sessions(*arguments):
        return run("sessions", shared.target, *arguments, FARHAND_TOKEN=TOKEN)

    session.publish("[red]\x1b", taking(2, W1))
    variable = fh.Variable(taking(1), shared_name="v")
    hog = shared.connect()
    held = [taking(20), taking(4, W1)]
    stuck = gate(fh.ones(1, device=W0))
    gate.wait_until_reached()

    listing = json.loads(sessions("--json").stdout)
    first = listing["sessions"][0]
    assert (first["id"], first["user"], first["pid"]) == (
        id_of(hog),
        getpass.getuser(),
        os.getpid(),
    )
    assert first["memory_bytes"] // MIB == 24 and len(first["tasks"]) == 2
    assert first["cpu_seconds"] > 0 and first["age_seconds"] > 0
    assert [(x["kind"], x["memory_bytes"], x["pid"]) for x in listing["names"]] == [
        ("published", 2 * MIB, os.getpid()),
        ("variable", MIB, os.getpid()),
    ]
    table = sessions().stdout
    assert id_of(hog) in table and "[red]\\x1b" in table

    done = sessions("--end", id_of(hog), "--delete", "v", "--delete", "[red]\x1b")
    assert done.returncode == 0, done.stderr
    wait_until(lambda: session.stats(W0).live_bytes < MIB)  # though its kernel is still running
    assert session.published() == []
    for use in stuck.numpy, held[1].numpy, lambda: taking(1):
        with pytest.raises(errors.AbortedError, match="farhand sessions --end"):
            use()
    with pytest.raises(errors.FailedPreconditionError, match="has been deleted"):
        variable.numpy()
    assert "no worker has the session 'typo'" in error_of(sessions("--end", "typo"))


def test_a_worker_caps_leases_and_logs_sessions_and_refusals(rig, tmp_path):
    with Background(tmp_path) as start:
        flags = "--listen", "127.0.0.1:0", "--max-lease", 0.1, "--max-sessions", 1, "--no-tls"
        worker = start("worker", *flags, "--heartbeat-timeout", SHORT, FARHAND_TOKEN=TOKEN)
        spec = {"worker": [worker.ready()]}
        relay = rig.relay(spec["worker"][0])
        session = rig.connect({"worker": [relay.address]}, tls=False, keep_alive_secs=3600)
        owner = f"session {id_of(session)} of {getpass.getuser()} .*{os.getpid()}.*"
        worker.wait_to_print(f"{owner} has started")
        with pytest.raises(errors.LimitExceededError):
            rig.connect(spec, tls=False)
        worker.wait_to_print("refused a session from .*--max-sessions")
        for _ in range(15):
            with pytest.raises(errors.AuthenticationError):
                rig.connect(spec, tls=False, token=new_token())
        relay.partition()
        worker.wait_to_print(f"(?s)lease of 0.1 s ran out.*{owner} has ended")
        assert 5 < worker.output.count("which lacks the token") < 15


def test_a_sparing_log_counts_what_it_left_out():
    def record():
        return logging.makeLogRecord({"msg": "refused"})

    sparing = Sparing(burst=2, per_second=20)
    passed = [sparing.filter(record()) for _ in range(50)]
    assert passed[:2] == [True, True] and passed.count(True) < 25
    later = wait_until(lambda: sparing.filter(each := record()) and each)
    assert "earlier lines were left out" in later.getMessage()

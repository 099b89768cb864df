"""How tensors and sessions look in a notebook."""

import os
import signal
from xml.etree import ElementTree

import farhand as fh
from farhand._base import markup
from tests.faults import plugin as faults
from tests.insight.support import MARKUP, WORKER_0, WORKER_1
from tests.support import W0, W1, wait_until


def parsed(value):
    return ElementTree.fromstring(value._repr_html_())


def text(element):
    return "".join(element.itertext())


def rows(session):
    return [list(map(text, row)) for row in parsed(session).find("tbody")]


def test_a_tensor_shows_its_facts_and_values(device):
    shown = text(parsed(fh.reshape(fh.arange(6, dtype=fh.int32), (2, 3))))
    assert shown == f"Tensor shape (2, 3) · int32 · 24 B · {device}[[0, 1, 2],\n [3, 4, 5]]"
    assert text(parsed(fh.Variable(1.5))).startswith("Variable shape ()")


def test_a_large_tensor_is_not_fetched(session):
    x = fh.arange(1_000_000, device=W0)
    with fh.profile() as profile:
        shown = text(parsed(x))
    assert "2, ..., 999997" in shown
    assert "gather" in [cost.name for cost in profile.ops]


def test_a_failed_tensor_shows_its_error_as_text(watched):
    with fh.connect(watched):
        element = parsed(fh.apply_op("complain", fh.ones(1, device=W0), text=MARKUP))
    assert MARKUP in text(element)
    assert element.find(".//img") is None


def test_no_text_is_taken_for_mathematics():
    words = r"$a$ \(b\) \begin{c}"
    element = ElementTree.fromstring(markup.paragraph(words))
    assert text(element) == words
    assert [span.text for span in element] == ["$", "$", "\\", "\\", "\\"]


def test_a_session_shows_its_workers_without_waiting_for_their_work(tmp_path):
    settings = {"memory_limit": "1GiB", "plugins": [faults.__name__]}
    with (
        fh.LocalCluster(2, auto_restart=False, **settings) as cluster,
        fh.connect(cluster) as session,
    ):
        x = fh.ones(1 << 17, device=W0)
        held = fh.apply_op("gate", x, folder=str(tmp_path))
        try:
            wait_until((tmp_path / "reached").exists)
            first, second = rows(session)
        finally:
            (tmp_path / "open").touch()
        held.numpy()
        assert first[:2] == [WORKER_0, "alive"] and second[0] == WORKER_1
        assert first[3].startswith("CPU:0: ") and first[3].endswith("of 1.0 GiB")
        os.kill(cluster.pid(W1), signal.SIGKILL)
        wait_until(lambda: rows(session)[1][1] in ("unreachable", "lost"))
    assert session._repr_html_() is None

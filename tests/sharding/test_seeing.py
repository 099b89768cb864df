"""What `repr` and a notebook show of a sharded tensor."""

from xml.etree import ElementTree

import numpy as np
import pytest

import farhand as fh
from tests.sharding.support import any_mesh, anyhow, traffic


def test_repr_draws_the_shards(mesh, grid):
    assert repr(grid.shard(np.zeros((5, 4)), "data", "model")).endswith(
        "layout=('data', 'model'))\n"
        "    ┌───0:2────┬───2:4────┐\n"
        "0:3 │ worker 0 │ worker 1 │\n"
        "3:5 │ worker 2 │ worker 3 │\n"
        "    └──────────┴──────────┘"
    )
    assert "│ worker 0, 2 │ worker 1, 3 │" in repr(fh.Variable(grid.shard(np.zeros(4), "model")))
    assert repr(mesh.shard(np.zeros(2))).endswith("layout=(None,))")
    assert str(mesh.shard(np.arange(3), "all")) == "[0 1 2]"


@pytest.mark.filterwarnings("error")
def test_only_the_corners_leave_their_workers(session, mesh):
    array = np.arange(1_000_000).reshape(2000, 500)
    x = fh.asarray(array, device=mesh)
    with traffic(session) as sent:
        text, page = repr(x), x._repr_html_()
    assert np.array2string(array, separator=", ", prefix="Tensor(") in text
    assert "999999" in page and page.count("<rect") == 3
    assert sent.to_client < 3000 and sent.bytes.sum() < 20_000


def test_any_layout_has_a_picture(session):
    rng = np.random.default_rng(0)
    for shape in [(), (0, 2), (9,), (7, 6), (4, 5, 6)] * 4:
        x = anyhow(any_mesh(session, rng), np.ones(shape), rng)
        assert "layout=" in repr(x)
        assert ElementTree.fromstring(x._repr_html_()).findall("svg/rect")

import pytest
from numpy.testing import assert_allclose

from examples import convnet
from tests.marks import slow


@pytest.mark.parametrize(("epochs", "least"), [(1, 0.5), slow(convnet.EPOCHS, 0.97)])
def test_the_split_network_learns_digits_as_the_local_one_does(session, monkeypatch, epochs, least):
    monkeypatch.setattr(convnet, "EPOCHS", epochs)
    losses, accuracy = convnet.train(convnet.SPLIT)
    local_losses, _ = convnet.train(convnet.LOCAL)
    assert accuracy >= least
    assert_allclose(losses, local_losses, rtol=1e-3, atol=1e-5)

from numpy.testing import assert_allclose

from examples import convnet


def test_the_split_network_learns_digits_as_the_local_one_does(session):
    losses, accuracy = convnet.train(convnet.SPLIT)
    local_losses, _ = convnet.train(convnet.LOCAL)
    assert accuracy >= 0.97
    assert_allclose(losses, local_losses, rtol=1e-3, atol=1e-5)

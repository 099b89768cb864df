"""Farhand's pytest plugin. pytest loads it for every project, so it imports Farhand only on use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from farhand import Session
    from farhand.testing import Cluster

_SHARED: pytest.StashKey[Cluster] = pytest.StashKey()
_SESSION: pytest.StashKey[Session] = pytest.StashKey()


@pytest.fixture(scope="session")
def farhand_cluster_options() -> dict[str, Any]:
    """The keywords of `LocalCluster` for both clusters. Override it to change them."""
    return {}


@pytest.fixture(scope="session")
def farhand_cluster(
    farhand_cluster_options: dict[str, Any], pytestconfig: pytest.Config
) -> Iterator[Cluster]:
    """A cluster that this process's tests share. Harm done to it is undone after each test."""
    from farhand.testing import Cluster

    with Cluster(**farhand_cluster_options) as cluster:
        pytestconfig.stash[_SHARED] = cluster
        yield cluster
        del pytestconfig.stash[_SHARED]


@pytest.fixture
def farhand_own_cluster(farhand_cluster_options: dict[str, Any]) -> Iterator[Cluster]:
    """A cluster for one test, whose daemons can be partitioned too."""
    from farhand.testing import Cluster

    with Cluster(**farhand_cluster_options, relayed=True) as cluster:
        yield cluster


@pytest.fixture
def farhand_session(request: pytest.FixtureRequest) -> Iterator[Session]:
    """A new default session. The test fails if it leaves an error unread, or a name behind.

    It is on `farhand_own_cluster` if the test has that, and otherwise on `farhand_cluster`.
    """
    from farhand import connect, testing

    is_own = "farhand_own_cluster" in request.fixturenames
    cluster = request.getfixturevalue("farhand_own_cluster" if is_own else "farhand_cluster")
    # The test may close its session, so another watches the names.
    with connect(cluster) as watcher, testing.no_leaked_names(watcher), connect(cluster) as session:
        request.node.stash[_SESSION] = session
        yield session
        del request.node.stash[_SESSION]
        cluster.mend()


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Makes an unread error the test's own failure, and not one of its teardown."""
    if session := item.stash.get(_SESSION, None):
        __tracebackhide__ = True
        from farhand import testing

        for fixture in ("farhand_own_cluster", "farhand_cluster"):
            if cluster := getattr(item, "funcargs", {}).get(fixture):
                cluster.mend()
        testing.raise_unread(session)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    if cluster := item.config.stash.get(_SHARED, None):
        cluster.mend()

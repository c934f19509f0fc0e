import pytest

from tests.distributed.cluster import Cluster


@pytest.fixture(scope="package")
def clusters():
    started = {}
    yield started
    for cluster in started.values():
        cluster.stop()


@pytest.fixture
def on_ranks(clusters):
    """Call a function in each of `size` real processes, which are kept for the next test, and list the results."""

    def on_ranks(size, function, *args, **kwargs):
        if size not in clusters or not clusters[size].is_alive():
            clusters[size] = Cluster(size)
        return clusters[size].call(function, *args, **kwargs)

    return on_ranks

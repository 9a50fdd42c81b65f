import pytest

from devcluster import Cluster
from devcluster.cluster import can_isolate


@pytest.fixture
def make_cluster(tmp_path):
    clusters = []

    def make(**settings):
        clusters.append(Cluster(tmp_path / f"cluster-{len(clusters)}", **settings))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.close()
        assert cluster.processes() == []


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.fixture
def isolated(cluster):
    if not cluster.isolated:
        pytest.skip("pods cannot be isolated here")
    return cluster


@pytest.fixture(params=[True, False], ids=["isolated", "shared"])
def either(request, make_cluster):
    if request.param and not can_isolate():
        pytest.skip("pods cannot be isolated here")
    return make_cluster(isolate=request.param)

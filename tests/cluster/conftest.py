"""Run these tests as `scripts/isolated.sh pytest tests/cluster`."""

import pytest

from tests.support.services import S3, Ray, postgres  # noqa: F401


@pytest.fixture(scope="session")
def s3():
    with S3() as service:
        yield service


@pytest.fixture(scope="session")
def ray_cluster(s3, cache_dir):
    """Its nodes inherit the keys of `s3`."""
    with Ray() as service:
        yield service


@pytest.fixture
def ray(ray_cluster):
    """Both nodes run, whatever an earlier test killed."""
    ray_cluster.add("a", "b")
    return ray_cluster

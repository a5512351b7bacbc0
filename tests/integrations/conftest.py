import pytest

from tests.pool import Pool


@pytest.fixture(scope="package")
def _pools():
    pools = []
    yield pools
    for pool in pools:
        pool.close()


@pytest.fixture
def job(_pools):
    """Three processes whose default group runs on the backend."""
    if not (_pools and _pools[-1].alive):
        _pools.append(Pool("aaa", backend="gradwire"))
    return _pools[-1]

import pytest

from tests.pool import Pool

MOST_PROCESSES = 24


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3)` or `ranks("aabb")` is a pool of processes that have called `gw.init()`."""
    pools = {}

    def get(hosts, **env):
        hosts = "a" * hosts if isinstance(hosts, int) else hosts
        key = hosts, tuple(sorted(env.items()))
        pool = pools.pop(key, None)
        if pool is None or not pool.alive:
            while sum(each.size for each in pools.values()) + len(hosts) > MOST_PROCESSES:
                pools.pop(next(iter(pools))).close()
            pool = Pool(hosts, env)
        pools[key] = pool
        return pool

    yield get
    for pool in pools.values():
        pool.close()

import functools

import pytest

pytest.register_assert_rewrite("tests.adapterhub.answers")


@pytest.fixture(scope="session")
def seeded_bases(tmp_path_factory):
    from tests.adapterhub.record import seeded_base

    return functools.cache(lambda family: seeded_base(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def seeded_engines(seeded_bases):
    """`seeded_engines(family, **settings)` is a shared engine on the base that the answers were recorded on."""
    from tests.support.engines import LocalEngine

    started = []

    @functools.cache
    def engine(family, **settings):
        started.append(LocalEngine(seeded_bases(family), **{"max_batch_tokens": 4096} | settings))
        return started[-1]

    yield engine
    for one in started:
        one.close()

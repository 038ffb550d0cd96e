"""Fixtures for tests that run an engine in process."""

import functools

import pytest

import tests.support.devices  # noqa: F401 (before anything imports Triton)

pytest.register_assert_rewrite("tests.support.parity")


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """`bases(family)` is the folder of a tiny checkpoint."""
    from tests.support.models import tiny_base

    return functools.cache(lambda family: tiny_base(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def engines(bases):
    """`engines(family, **settings)` is a shared engine, unquantized unless the settings say otherwise."""
    from tests.support.engines import LocalEngine

    started = []

    @functools.cache
    def engine(family, **settings):
        started.append(LocalEngine(bases(family), **settings))
        return started[-1]

    yield engine
    for one in started:
        one.close()

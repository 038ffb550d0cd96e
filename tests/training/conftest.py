import functools

import pytest

from tests.cli.invoking import Cli


@pytest.fixture
def cli(server, tenant):
    return Cli(server.url, tenant.key)


@pytest.fixture(scope="session")
def base_of(base_paths, tmp_path_factory):
    """A tiny base by family. `bert`, `llama` and `t5` are the ones that the shared server has."""
    from tests.support.models import tiny_base

    @functools.cache
    def base(family):
        return base_paths.get(family) or tiny_base(family, tmp_path_factory.mktemp(family))

    return base


@pytest.fixture(autouse=True)
def one_thread(request):
    """Tiny models gain nothing from a second thread, and lose much when a core is busy."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(threads if request.node.get_closest_marker("large") else 1)
    yield
    torch.set_num_threads(threads)

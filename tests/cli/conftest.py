import pytest

from tests.cli.invoking import Cli


@pytest.fixture
def cli(server, tenant):
    return Cli(server.url, tenant.key)


@pytest.fixture(scope="session")
def classifiers(base_paths, tmp_path_factory):
    """Two adapters for `bert` that disagree."""
    from tests.support.models import make_adapter

    labels = ["NA", "007", "[bold]late[/bold]"]
    return [
        make_adapter(base_paths["bert"], tmp_path_factory.mktemp("adapter"), seed=seed, labels=labels)
        for seed in (1, 2)
    ]

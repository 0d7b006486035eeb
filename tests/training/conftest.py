import pytest

from tests.training.playground import save_playground


@pytest.fixture(scope="session")
def playground_folder(tmp_path_factory):
    return save_playground(tmp_path_factory.mktemp("playground"), range(40))

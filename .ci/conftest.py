import pytest
from clients.sample import serve_sample


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    with serve_sample(tmp_path_factory.mktemp("sample")) as server:
        yield server

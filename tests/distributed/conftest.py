import pytest

from tests.distributed.nets import write_data
from tests.distributed.support import ENVIRONMENT


@pytest.fixture
def job_files(clean_slate, monkeypatch):
    write_data("small")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)

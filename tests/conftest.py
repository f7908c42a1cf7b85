import gc
import itertools
import os

import mcp_client
import pytest
from clients.sample import serve_sample
from forks import Launcher
from harness import MODULE, Hold, Local, VirtualTime, jobs, wait_for, write_config, write_tree

import filemanager_mcp as fm


def pytest_collection_finish():
    """What pytest has collected stays to the end, so the garbage collector need not look at it."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    with Launcher(MODULE) as launcher, pytest.MonkeyPatch.context() as patch:
        patch.setattr(mcp_client, "start_process", launcher.start)
        yield


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in fm.VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """An HTTP server of the project in clients/sample.py."""
    with serve_sample(tmp_path_factory.mktemp("sample")) as server:
        yield server


@pytest.fixture
def project(tmp_path):
    """project(files, **settings): an in-process client for a root called data, at `.root`."""
    clients, numbers = [], itertools.count()

    def make(files, indexing=False, **settings):
        folder = tmp_path / str(next(numbers))
        root = write_tree(folder / "data", files)
        config = write_config(folder / "projects.yaml", {"paths": [root], **settings})
        clients.append(Local(config, indexing))
        clients[-1].root, clients[-1].config_path = root, config
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def virtual_time(monkeypatch):
    monkeypatch.setattr(fm, "time", VirtualTime())
    yield fm.time
    assert not fm.time.has_missed_a_job, "a query runs in real time: use `hold`"


@pytest.fixture
def hold(monkeypatch):
    """hold(path, offset): a Hold. No job outlives the test."""
    holds = []

    def make(path, offset=0):
        holds.append(Hold(path, offset))
        monkeypatch.setattr(os, "read", holds[-1].read)
        return holds[-1]

    yield make
    for one in holds:
        one.release()
    wait_for(lambda: not jobs())


@pytest.fixture
def patient_jobs(monkeypatch):
    """However short search_timeout is, and however busy the machine, no load is given up."""
    monkeypatch.setattr(fm, "JOB_TIMEOUTS", 1000)
    monkeypatch.setattr(fm, "UNASKED_TIMEOUTS", 1000)


@pytest.fixture
def reads(monkeypatch):
    """The length of each read from the disk."""
    lengths, read = [], os.read

    def counting(fd, length):
        data = read(fd, length)
        lengths.append(len(data))
        return data

    monkeypatch.setattr(os, "read", counting)
    return lengths


@pytest.fixture
def slow_disk(virtual_time, monkeypatch):
    """slow_disk(bytes_per_second): from now on, reading takes virtual time, and nothing else."""

    def slow_down(bytes_per_second):
        read = os.read

        def slow_read(fd, length):
            data = read(fd, length)
            virtual_time.now += len(data) / bytes_per_second
            return data

        monkeypatch.setattr(os, "read", slow_read)

    return slow_down


@pytest.fixture
def ask(project):
    """ask(file name, content, sql, typed, **table): the result for a table t of that one file."""

    def run(name, content, sql="select * from t", typed=None, **table):
        tables = [{"name": "t", "path": f"data/{name}", **table}]
        given = {} if typed is None else {"typed": typed}
        return project({name: content}).call("query", tables=tables, sql=sql, **given)

    return run

import pytest

from nodeagent.client import Client
from tests.agents.rig import Cluster


@pytest.fixture(scope="module")
def agent(tmp_path_factory, forked):
    cluster = Cluster(tmp_path_factory.mktemp("client"), forked)
    try:
        yield cluster.form(1, gpus=2)[0]
    finally:
        cluster.close()


@pytest.fixture
def client(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NODEAGENT_SOCKET", agent.socket)
    with Client() as client:
        yield client

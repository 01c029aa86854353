import pytest


@pytest.fixture
def dot_ssh(tmp_path, monkeypatch):
    """~/.ssh of a user who has no SSH agent."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh"

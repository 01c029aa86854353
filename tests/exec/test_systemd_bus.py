import asyncio

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec import systemd, systemd_bus
from nodeagent.model.launch import Launch


def test_a_start_that_systemd_never_answers_fails_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(systemd_bus, "SOCKET", str(tmp_path / "private"))
    monkeypatch.setattr(systemd_bus, "_ANSWER_SECONDS", 0.2)
    with pytest.raises(Refusal, match=r"systemd on gpu-01 .* not answer .*private.*No such file"):
        asyncio.run(systemd.start_unit("a-0-1", Launch(("true",)), ["/bin/true"], "gpu-01"))

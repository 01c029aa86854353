import io
from types import SimpleNamespace

from nodeagent.errors import Refusal
from nodeagent.ray.cli import rollout


def test_file_mounts_are_sent_again_if_their_only_host_was_lost(monkeypatch):
    uploads = iter(["lost", "kept"])

    def put(target, body):
        if body["upload"] == "lost":
            raise Refusal("no_upload", "No host that answers has the upload.")
        return {"warnings": [], "changes": [{"service": "lab-head", "action": "created"}]}

    monkeypatch.setattr(rollout, "send_upload", lambda *_: next(uploads))
    monkeypatch.setattr(rollout, "LOOK_EVERY", 0)
    said, mounts = [], (io.BytesIO(), SimpleNamespace(files=1, size=1))
    agent, display = SimpleNamespace(put=put), SimpleNamespace(remark=said.append)
    file = SimpleNamespace(text="", launched=None)
    rollout.Rollout(agent, file, mounts, display, yes=False).put({})
    assert said[-1] == "Services: lab-head created."

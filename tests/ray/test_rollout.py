import io
from types import SimpleNamespace

from nodeagent.errors import Refusal
from nodeagent.ray.cli import rollout
from nodeagent.ray.launched import digests_of
from tests.ray.file.files import read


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
    file = read()
    rollout.Rollout(agent, file, mounts, display, yes=False).put({})
    assert said[-1] == "Services: lab-head created."


def test_aws_credentials_are_not_sent_unless_a_command_has_them():
    text = """\
cluster_name: lab
shared: &secret "s3cr/et+"
provider:  # was s3cr/et+
  type: aws
  region: west
  aws_credentials: {aws_access_key_id: lab, aws_secret_access_key: *secret, aws_session_token: t0k}
setup_commands: [login t0k]
"""
    sent = []

    def put(target, body):
        sent.append(body["text"])
        return {"warnings": [], "changes": []}

    agent, display = SimpleNamespace(put=put), SimpleNamespace(remark=lambda text: None)
    rollout.Rollout(agent, file := read(text, ""), None, display, yes=False).put({})
    assert [sent[0].count(secret) for secret in ("s3cr/et+", "lab", "t0k")] == [0, 1, 1]
    plan = read(sent[0], "").plan
    assert (plan.name, plan.head) == ("lab", file.plan.head)
    assert digests_of(plan.cloud) == digests_of(file.plan.cloud)

"""Serving from a laptop. tests/system/serving has the rest of what an exposed port promises."""

import json
from pathlib import Path

from tests.system.serving import model_server
from tests.system.serving.load import Load

SERVICE = """
name: model
service: true
upload: .
command: /usr/bin/python3 -IS model_server.py 8000
env: {{VERSION: "{version}", LOG: /dev/null}}
expose: {port}:8000
"""


def apply(person, version, port=8080):
    person.write("model/model_server.py", Path(model_server.__file__).read_text())
    person.write("model/model.yaml", SERVICE.format(version=version, port=port))
    return person.ctl("apply", "model.yaml", cwd="model")


def test_a_user_serves_and_updates_a_model_and_a_colleague_cannot_have_its_port(lab):
    said = apply(lab.alice, 1).stdout
    try:
        assert all(f"{server.address}:8080" in said for server in lab.servers), said
        service = json.loads(lab.alice.out("explain", "model", "--json"))
        (exposed,) = service["expose"]
        assert exposed["addresses"] == [f"{server.address}:8080" for server in lab.servers]
        assert "alice's service model" in apply(lab.bob, 1).stderr
        assert "admin" in apply(lab.bob, 1, port=80).stderr
        with Load(lab.laptop.host, [server.host for server in lab.servers], 8080) as load:
            load.await_copies("1", 1)
            assert "updated" in apply(lab.alice, 2).stdout
            load.await_copies("2", 1)
            lab.gpu1.agent.await_job(service["id"], lambda job: len(job["tasks"]) == 1)
            load.await_copies("2", 1)
        assert (load.failures, load.reconnections) == ([], 0)
    finally:
        lab.alice.ctl("cancel", "model")

"""What `cancel --mine` says of what it leaves."""

import io
import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from nodeagent.ctl.cancel import cancel


@pytest.mark.parametrize(
    ("names", "start", "end"),
    [(["lab"], "The Ray cluster lab", "lab stays up."), (["a", "b"], "The Ray", "b stay up.")],
)
def test_a_ray_cluster_is_said_to_stay_up_and_not_to_be_untouched(names, start, end):
    done = {"jobs": 1, "services": [], "wholes": [f"the Ray cluster {name}" for name in names]}
    agent = SimpleNamespace(open=lambda *_, **__: io.StringIO(json.dumps(done)))
    cancelled, left = CliRunner().invoke(cancel, ["--mine"], obj=agent).output.splitlines()
    assert cancelled == "Cancelled 1 job." and left.startswith(start) and left.endswith(end)

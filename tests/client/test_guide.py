"""The examples of docs/client.md, run in order, print what the page shows."""

import re
import subprocess
import sys

from tests.agents.rig import ROOT, environment

EXAMPLE = re.compile(r"```python\n(.*?)```\n\n```text\n(.*?)```", re.DOTALL)
TRAIN = "for epoch in 1, 2: print(f'epoch {epoch}: loss {0.5**epoch:.2f}')"


def examples():
    """As one program, and what it prints."""
    programs, outputs = zip(*EXAMPLE.findall((ROOT / "docs/client.md").read_text()), strict=True)
    return "".join(programs), "".join(outputs)


def test_the_guide_shows_real_output(cluster, tmp_path):
    agent = cluster.add("gpu-01", gpus=2)
    cluster.form()
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(TRAIN)
    program, output = examples()
    ran = subprocess.run(
        [sys.executable, "-W", "error", "-c", program],
        cwd=project,
        env=environment(NODEAGENT_SOCKET=agent.socket),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (ran.stderr, ran.stdout) == ("", output)

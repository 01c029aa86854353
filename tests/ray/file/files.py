"""Small cluster.yaml files for tests. What a test adds begins on line 5."""

from pathlib import Path

import pytest

from nodeagent.ray.file.reader import parse_cluster_file
from nodeagent.textfile import InvalidFile

SAMPLE = Path(__file__).parent / "samples/cluster.yaml"
THREE_HOSTS = """\
provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]
"""


def read(more="", base=THREE_HOSTS):
    return parse_cluster_file(base + more, "c.yaml")


def refusal(more="", base=THREE_HOSTS):
    with pytest.raises(InvalidFile) as caught:
        read(more, base)
    return caught.value.message

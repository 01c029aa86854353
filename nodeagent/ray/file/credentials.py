"""A cluster.yaml's text without its `aws_credentials`, for the agents to read."""

import re
from dataclasses import replace

from nodeagent.ray.file.reader import ClusterFile, parse_cluster_file
from nodeagent.ray.plan import RayPlan
from nodeagent.textfile import InvalidFile

WITHHELD = "withheld"


def text_for_hosts(file: ClusterFile) -> str:
    """It has the same lines and the same meaning, so a secret that a command spells out stays."""
    text = file.text
    if not file.secrets:
        return text
    meaning = _meaning(text)
    secret = "|".join(map(re.escape, sorted(file.secrets, key=len, reverse=True)))
    # An anchor may put the value anywhere in the file, so each place is tried.
    for found in reversed(list(re.finditer(rf"(?<!\w)(?:{secret})(?!\w)", text))):
        without = text[: found.start()] + WITHHELD + text[found.end() :]
        if _meaning(without) == meaning:
            text = without
    return text


def _meaning(text: str) -> list[RayPlan]:
    try:
        file = parse_cluster_file(text)
    except InvalidFile:
        return []
    plans = (each.plan for each in (file, file.launched) if each)
    return [replace(plan, cloud=plan.cloud and plan.cloud.for_hosts()) for plan in plans]

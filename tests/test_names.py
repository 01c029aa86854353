"""One name has one meaning."""

import ast
from collections import defaultdict
from pathlib import Path

import nodeagent


def test_no_two_public_classes_share_a_name():
    package, homes = Path(nodeagent.__file__).parent, defaultdict(list)
    for path in package.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path.relative_to(package)))
    assert "Job" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

"""Finding in Ray's logs why its dashboard has failed."""

import os

import pytest

from nodeagent.ray.parts.inside.dashboard_error import cause_in

INFO = "2025-01-01 05:26:40,106\tINFO head.py:295 -- Loaded 9 subprocess modules\n"
FATAL = (
    "2025-01-01 05:26:42,687\tERROR dashboard.py:304 -- The dashboard on node gpu1 failed with the "
    "following error:\nTraceback (most recent call last):\n    raise RuntimeError(\n{}\n\n"
).format
EOF = "RuntimeError: Module JobHead failed to start. Received EOF from pipe."


@pytest.mark.parametrize(
    ("logs", "is_gone", "cause"),
    [
        ({".log": INFO + FATAL("OSError: full"), ".err": ""}, False, "OSError: full"),
        ({".log": FATAL("OSError: former head's") + INFO}, False, ""),
        ({".log": FATAL(EOF), "_JobHead.err": "KeyError: 1"}, False, "KeyError: 1"),
        ({".log": FATAL(EOF)}, False, EOF),
        ({".1.err": "ImportError: early"}, True, "ImportError: early"),
        ({".err": "ImportError: harmless"}, False, ""),
        ({".log": INFO, "_agent.log": FATAL("OSError: another's")}, True, ""),
    ],
)
def test_only_the_error_that_ended_this_dashboard_counts(logs, is_gone, cause, tmp_path):
    for ending, text in logs.items():
        (path := tmp_path / f"dashboard{ending}").write_text(text)
        os.utime(path, (10, 10))
    assert cause_in(str(tmp_path), 10, is_gone) == cause
    assert cause_in(str(tmp_path), 11, is_gone) == ""

"""`status` at sizes that no test can run."""

from types import SimpleNamespace

from click.testing import CliRunner

from nodeagent.ctl.status import status
from tests.ctl.large import context_with, large_status


def lines_of(answer, *flags):
    agent = SimpleNamespace(get=lambda target: answer)
    ran = CliRunner().invoke(status, flags, parent=context_with(agent), catch_exceptions=False)
    return ran.output.splitlines()


def hosts_in(lines):
    return [int(line[4:7]) for line in lines if line.startswith("gpu-")]


def test_a_hundred_hosts_fit_on_a_screen_with_their_problems_first():
    lines = lines_of(large_status())
    assert lines[0].startswith("! gpu-041 is not answering") and len(lines) <= 24
    assert hosts_in(lines) == [41, 77, 58, 90, 1, 2, 3, 4, 5]
    assert "91 alive" in lines[-1] and "--all" in lines[-1]
    assert hosts_in(lines_of(large_status(), "--all")) == list(range(1, 101))


def test_the_loss_of_a_rack_does_not_scroll_the_problems_away():
    lines = lines_of(large_status(failed=range(20, 60)))
    assert len(lines) <= 40 and hosts_in(lines)[-5:] == [1, 2, 3, 4, 5]
    assert "55 alive, 28 failed" in lines[-1]

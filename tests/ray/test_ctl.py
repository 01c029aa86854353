import pytest

from nodeagent.ctl.progress import HostRow, StepState, layout
from nodeagent.ray.cli.hosts import match_nodes
from nodeagent.ray.cli.report import Failure, end_take_down, failure_lines


def node(name, address, state="alive"):
    return {"name": name, "address": f"{address}:7946", "state": state}


def test_a_short_screen_shows_failures_and_then_the_longest_at_work():
    rows = {
        "done": HostRow(StepState.READY, "ready", 0),
        "fresh": HostRow(StepState.WORKING, "setup", 9),
        "stuck": HostRow(StepState.WORKING, "pull", 1),
        "bad": HostRow(StepState.FAILED, "no Docker", 5),
    }
    *hosts, tally = (line for _, line in layout(rows, 3, 10))
    assert [line.split() for line in hosts] == [["bad", "no", "Docker"], ["stuck", "9s", "pull"]]
    assert tally == "1 failed, 2 at work, 1 ready (2 not shown)"


def test_hosts_match_nodes_by_name_then_address_then_short_name():
    nodes = [node("gpu1", "192.0.2.1"), node("gpu2", "192.0.2.2"), node("old", "192.0.2.3", "left")]
    hosts = ["gpu1", "192.0.2.2", "gpu1.west", "GPU1.east", "192.0.2.3", "stranger"]
    found = match_nodes(hosts, nodes, None, lambda host: ["192.0.2.2"] * (host == "gpu1.west"))
    assert found == {"gpu1": "gpu1", "192.0.2.2": "gpu2", "gpu1.west": "gpu2", "GPU1.east": "gpu1"}


def test_a_short_name_that_fits_two_nodes_matches_neither():
    nodes = [node("gpu1.east", "192.0.2.1"), node("gpu1.west", "192.0.2.2")]
    assert match_nodes(["gpu1"], nodes, None, lambda host: []) == {}


def test_another_sites_host_is_not_taken_for_its_namesake_here():
    nodes, dns = [node("gpu1", "192.0.2.1")], {"gpu1.west": ["198.51.100.1"], "gpu1.lan": []}
    assert match_nodes(list(dns), nodes, None, dns.get).keys() == dns.keys()
    found = match_nodes(list(dns), nodes, None, dns.get, may_be_elsewhere=True)
    assert found == {"gpu1.lan": "gpu1"}


def test_a_shared_fault_is_told_once_without_colours_or_progress():
    output = ("10%\r100%", "\x1b[31mno such package\x1b[0m")
    failures = [Failure(host, "worker", "setup", "pip failed", output) for host in "ab"]
    lines = ["a, b: worker: pip failed", "    | 100%", "    | no such package"]
    assert failure_lines(failures) == lines


def test_a_take_down_fails_and_names_a_host_that_did_not_confirm(capsys):
    silent = {"node": "b", "message": "it is silent"}
    with pytest.raises(SystemExit, match="1"):
        end_take_down({"name": "lab", "confirmed": ["a"], "unconfirmed": [silent]}, as_json=False)
    assert "b did not confirm: it is silent" in capsys.readouterr().err

"""A cluster that follows the head keeps enough copies of Ray's state."""

from dataclasses import replace

import pytest

from nodeagent.ray.following import follower_standbys, replacement
from nodeagent.ray.layout import lay_out
from tests.ray import test_services


def test_a_cluster_that_follows_the_head_stands_by_where_the_others_do_and_stays_there():
    plan = replace(test_services.PLAN, head_host="d", worker_hosts=())
    hosts = test_services.hosts()
    layout = lay_out(plan, hosts, {}, "b", None, others_stand_by=("a", "b", "c"))
    assert (layout.head, layout.standbys) == ("d", ("b", "a", "c"))
    assert "also runs on b, a and c" in layout.warnings[0]
    assert lay_out(plan, hosts, {}, "c", layout, others_stand_by=()).standbys == layout.standbys


def test_a_users_first_cluster_has_its_head_where_the_lease_is():
    layout = lay_out(test_services.PLAN, test_services.hosts(), {}, "d", None, others_stand_by=())
    assert layout.standbys == ("d", "a", "b")


@pytest.mark.parametrize("others", [(), ("b",)], ids=["alone", "beside one with no standby"])
def test_a_followers_own_hosts_make_up_for_too_few_standbys(others):
    def standbys(**keys):
        plan = replace(test_services.PLAN, head_host="d", **keys)
        return lay_out(plan, test_services.hosts(), {}, "b", None, others_stand_by=others).standbys

    assert standbys(worker_hosts=()) == ("b", "d")
    assert standbys(worker_hosts=("a", "c")) == ("b", "d", "a")
    assert standbys(worker_hosts=("a", "c"), takeover=False) == ("b",)


def hosts_with(**changes):
    return [replace(host, **changes.get(host.name, {})) for host in test_services.hosts()]


SILENT, DRAINING = {"silent_since": 1.0}, {"draining_since": 1.0}


def test_a_standby_that_is_silent_draining_or_gone_counts_as_no_copy():
    plan = replace(test_services.PLAN, head_host="d", worker_hosts=())
    for hosts, others in (
        (hosts_with(b=SILENT), ("a", "b", "c")),
        (hosts_with(b=DRAINING), ("a", "b", "c")),
        (hosts_with(), ("a", "gone", "c")),
    ):
        layout = lay_out(plan, hosts, {}, "a", None, others_stand_by=others)
        assert layout.standbys == (*others, "d")


def test_former_standbys_are_let_go_once_enough_others_have_had_the_state():
    everyone = set("abcghi")
    assert follower_standbys("abcghi", "ghi", "", everyone, 3) == tuple("ghi")
    assert follower_standbys("abcghi", "ghi", "", everyone - {"a", "h"}, 3) == tuple("bghi")
    assert follower_standbys("abc", "ghi", "", everyone, 3) == tuple("abcghi")


def test_hosts_that_are_away_are_not_added_one_by_one_with_each_apply():
    first = follower_standbys((), "ab", "ef", set("ab"), 3)
    assert first == follower_standbys(first, "ab", "ef", set("ab"), 3) == tuple("abe")


def test_a_missing_copy_is_replaced_on_one_of_the_clusters_own_hosts():
    def chosen(hosts, standbys="abc", own="abcd", pooled=()):
        host = replacement(tuple(standbys), tuple(own), hosts, pooled)
        return host and host.name

    assert chosen(hosts_with()) is None
    assert chosen(hosts_with(a=SILENT)) == chosen(hosts_with(b=DRAINING)) == "d"
    assert chosen(hosts_with(a=SILENT), own="abc") is None
    assert chosen(hosts_with(a=SILENT, d=DRAINING)) is None
    assert chosen(hosts_with(a=SILENT), standbys="abcd") is None
    assert chosen(hosts_with(), standbys="ab", pooled={"c"}) == "d"
    assert chosen(test_services.hosts(c=0), standbys="ab") == "d"

"""Which hosts a Serve router tries."""

import random

from nodeagent.ray.parts.serve_directory import (
    AVOIDED_FOR,
    OFFER_LASTS,
    ROUNDS_MISSED,
    OfferBoard,
    ProxyDirectory,
)


def directory_of(*ips, public=False):
    directory = ProxyDirectory(random.Random(1))
    directory.hear(dict.fromkeys(ips, public))
    return directory


def test_this_host_comes_first_and_the_heads_last_even_if_they_are_one():
    directory = directory_of("head", "other")
    assert directory.order("me", "head", 0) == ["me", "other", "head"]
    assert directory.order("head", "head", 0) == ["other", "head"]


def test_connections_are_spread_over_the_other_hosts():
    directory = directory_of("a", "b", "c")
    assert {directory.order("me", None, 0)[1] for _ in range(50)} == {"a", "b", "c"}


def test_a_host_that_failed_is_tried_last_for_a_while():
    directory = directory_of("head", "other")
    directory.failed("other", 10)
    assert directory.order("me", "head", 11) == ["me", "head", "other"]
    assert directory.order("me", "head", 10 + AVOIDED_FOR) == ["me", "other", "head"]


def test_a_new_heads_empty_board_closes_nothing_but_a_lasting_one_does():
    directory = directory_of("other", public=True)
    for _ in range(ROUNDS_MISSED - 1):
        directory.hear({})
    assert directory.is_public
    assert directory.order("me", None, 10**6) == ["me", "other"]
    directory.hear({})
    assert not directory.is_public
    assert directory.order("me", None, 10**6) == ["me"]


def test_proxies_on_loopback_open_no_public_port():
    assert not directory_of("a", "b").is_public


def test_the_board_forgets_a_host_that_no_longer_offers():
    board = OfferBoard()
    board.exchange({"a": True}, 0)
    assert board.exchange({"b": False}, OFFER_LASTS) == {"a": True, "b": False}
    assert board.exchange({}, OFFER_LASTS + 1) == {"b": False}

"""Which subscriptions a forwarder renews. The system tests show that a real GCS takes them."""

import asyncio

import pytest

from nodeagent.ray.parts import log_subscriptions


def subscription(subscriber, channel=7):
    return b"\x0a\x1c" + subscriber * 28 + b"\x12\x04\x08%c\x22\x00\x1a\x1c" % channel + b"\n" * 28


def poll(subscriber):
    return b"\x0a\x1c" + subscriber * 28 + b"\x10\x03"


def sent(*messages):
    return b"".join(b"frame\0" + len(message).to_bytes(4) + message for message in messages)


@pytest.fixture
def renewed(monkeypatch):
    """Takes connections, each with what was sent on it and whether it was the head that left."""
    requests = []

    async def subscribe(connect, token, request):
        requests.append(request)

    async def play(connections, step):
        subscriptions = log_subscriptions.LogSubscriptions()
        for data, head_left in connections:
            from_head = asyncio.StreamReader()
            with subscriptions.overhearing(from_head) as tap:
                for start in range(0, len(data), step):
                    tap(data[start : start + step])
                if head_left:
                    from_head.feed_eof()
        renewing = asyncio.ensure_future(subscriptions.keep_renewing(None, ""))
        await asyncio.sleep(0)
        renewing.cancel()
        return sorted(requests)

    monkeypatch.setattr(log_subscriptions, "_subscribe", subscribe)
    return lambda *connections, step=1000: asyncio.run(play(connections, step))


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_those_to_logs_are_renewed_when_the_head_goes(renewed, step):
    data = sent(subscription(b"a"), subscription(b"b", channel=3), poll(b"a"), poll(b"b"))
    assert renewed((data, True), step=step) == [subscription(b"a")]


def test_a_driver_that_has_left_is_subscribed_again_only_if_it_comes_back(renewed):
    first = sent(subscription(b"a"), subscription(b"b"), poll(b"a"))
    assert renewed((first, False), (sent(poll(b"b")), False)) == [subscription(b"b")]


def test_those_heard_longest_ago_are_forgotten(renewed, monkeypatch):
    monkeypatch.setattr(log_subscriptions, "KEPT", 2)
    data = sent(subscription(b"a"), subscription(b"b"), poll(b"a"), subscription(b"c"))
    assert renewed((data, True)) == [subscription(b"a"), subscription(b"c")]


def test_one_connection_cannot_push_out_a_drivers_subscription(renewed):
    flood = (subscription(b"a").replace(b"a" * 28, b"%028d" % n) for n in range(5000))
    connections = (
        (sent(subscription(b"d")), False),
        (sent(*flood), False),
        (sent(poll(b"d")), False),
    )
    assert renewed(*connections) == [subscription(b"d")]

"""Retrying a transfer, which may take hours and lose its connection many times."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from nodeagent.errors import Refusal

T = TypeVar("T")
HARMLESS = {"Idempotency-Key": "transfer"}
"""Headers that tell a connection that it may cut the request off, and send it to another host."""


def persevere(
    retrying: Callable[[Callable[[], Any]], Any],
    transfer: Callable[[], T],
    furthest: Callable[[], int],
    passing: Collection[str],
) -> T:
    """`retrying` is a connection's. Its minute begins anew when a try gets further than any."""

    def attempt() -> list[T]:
        before = furthest()
        try:
            return [transfer()]
        except Refusal as refusal:
            if refusal.code not in passing or furthest() <= before:
                raise
            return []

    results: list[T] = []
    while not results:
        results = retrying(attempt)
    return results[0]

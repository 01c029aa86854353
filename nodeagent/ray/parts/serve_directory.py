"""Which hosts have a healthy Serve proxy, and in which order to try them.

Every router tells the one on the head's host what it has, and hears what all have. A host drops out
only after several such rounds without it, so while there is no head nothing is forgotten.
"""

import random
from collections.abc import Mapping

Offers = Mapping[str, bool]
"""By a host's address: whether its proxy listens on every address."""

ROUND = 2.0
OFFER_LASTS = 3 * ROUND
ROUNDS_MISSED = 4
AVOIDED_FOR = 15.0


class OfferBoard:
    """On the head's host."""

    def __init__(self) -> None:
        self._offers: dict[str, tuple[bool, float]] = {}

    def exchange(self, offers: Offers, now: float) -> Offers:
        self._offers |= {ip: (public, now) for ip, public in offers.items()}
        self._offers = {ip: it for ip, it in self._offers.items() if now - it[1] <= OFFER_LASTS}
        return {ip: public for ip, (public, _) in self._offers.items()}


class ProxyDirectory:
    def __init__(self, rng: random.Random) -> None:
        self._rng, self._round = rng, 0
        self._hosts: dict[str, tuple[bool, int]] = {}
        self._failed_at: dict[str, float] = {}

    def hear(self, offers: Offers) -> None:
        self._round += 1
        self._hosts |= {ip: (public, self._round) for ip, public in offers.items()}
        oldest = self._round - ROUNDS_MISSED
        self._hosts = {ip: it for ip, it in self._hosts.items() if it[1] > oldest}

    def failed(self, ip: str, now: float) -> None:
        self._failed_at[ip] = now

    @property
    def is_public(self) -> bool:
        return any(public for public, _ in self._hosts.values())

    def order(self, own_ip: str, head_ip: str | None, now: float) -> list[str]:
        """This host is always among them, since it needs no one's word for what it has.

        The head's host comes late. A new head's proxy shares the worker's port there, and answers
        404 until it has its routes.
        """

        def rank(ip: str) -> tuple[bool, bool, bool, float]:
            avoided = ip in self._failed_at and now - self._failed_at[ip] < AVOIDED_FOR
            return avoided, ip == head_ip, ip != own_ip, self._rng.random()

        return sorted({own_ip, *self._hosts}, key=rank)

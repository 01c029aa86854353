"""What switches a pool's hosts on and off. Each turn is in the ledger before it hears of it."""

from abc import ABC, abstractmethod

from nodeagent.daemon.driver import Driver
from nodeagent.pools.records import Machine, PoolSpec
from nodeagent.state.command import Command

RECORD_TRIES = 6


class Launcher(ABC):
    """It records in the ledger what comes of each turn, and none of its methods waits for that."""

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether this leader may switch its hosts now."""

    @abstractmethod
    def start(self, pool: PoolSpec, machine: Machine) -> None: ...

    @abstractmethod
    def stop(self, pool: PoolSpec, machine: Machine) -> None: ...


async def record(driver: Driver, command: Command) -> bool:
    """Whether it took effect. It must be safe to repeat."""
    for _ in range(RECORD_TRIES):
        refusal = (await driver.ask(command)).outcome.refusal
        if refusal is None or refusal.code == "outdated":
            return refusal is None
    return False

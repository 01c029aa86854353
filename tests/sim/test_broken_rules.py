import functools
import itertools
import random

import pytest

from tests.sim.__main__ import main
from tests.sim.broken_rules import BROKEN_RULES
from tests.sim.scenario import Scenario
from tests.sim.world import simulate

MAX_SEEDS = 100
SHARING_CASES = {
    "hold-ignored": {
        "arrays at their limit", "holds", "jobs whose condition failed", "starts after another job",
        "tasks cancelled alone", "time limits by policy",
    },
    "late-backfill-kept": {
        "backfills called off", "kills after the grace", "preemptions in a gang", "rushes",
        "preemptions under faults", "reservations kept after backfill", "starts after giving way",
    },
}  # fmt: skip
"""By a broken rule whose scenarios are likely to reach them."""
sound_run = functools.cache(simulate)


def seeds_where(holds):
    seeds = (s for s in itertools.count() if holds(Scenario.draw(random.Random(s))))
    return itertools.islice(seeds, MAX_SEEDS)


def first_catch(rule):
    with rule.patch():
        results = map(simulate, seeds_where(rule.shows_in))
        return next((result for result in results if result.rule in rule.violates), None)


@pytest.mark.parametrize("name", BROKEN_RULES)
def test_a_broken_rule_is_caught_by_a_seed_that_passes_without_it(name):
    caught = first_catch(BROKEN_RULES[name])
    assert caught is not None, f"{MAX_SEEDS} seeds found nothing wrong"
    sound = sound_run(caught.seed)
    assert sound.rule is None, sound.complaint


@pytest.mark.parametrize("like", SHARING_CASES)
def test_seeds_reach_each_case_that_the_checks_of_sharing_are_for(like):
    missing = set(SHARING_CASES[like])
    for result in map(sound_run, seeds_where(BROKEN_RULES[like].shows_in)):
        assert result.rule is None, result.complaint
        missing -= {case for case, count in result.tally.items() if count}
        if not missing:
            break
    assert not missing


def test_the_command_that_a_failure_prints_replays_it(capsys):
    assert main(["--seeds", "5", "--break", "append-not-synced"]) == 1
    failure, replay = capsys.readouterr().out.splitlines()[:2]
    assert main(replay.partition("tests.sim")[2].split()) == 1
    assert failure in capsys.readouterr().out.splitlines()

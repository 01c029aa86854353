"""Runs rows of the benchmark, prints their figures, and merges them into build/bench.json."""

import argparse
import os
import re
import signal
import sys
import time
import traceback

from bench import results, table
from bench.rows import ROWS, goodput, sharing
from bench.systems.base import Missing
from tests.system.testbed import kernel

# These would change a system's defaults, or send its traffic elsewhere.
_FOREIGN = re.compile(
    r"(NODEAGENT|NOMAD|CONSUL|VAULT|ETCD|SERF|SLURM|SBATCH|CUDA|PET|GLOO)_.*|.*_PROXY|PYTHONDONT.*",
    re.I,
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"all by default: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, help="in place of each row's own number")
    part = parser.add_argument_group("a part of goodput, which is printed and not recorded")
    part.add_argument("--systems", nargs="+", choices=goodput.SYSTEMS)
    part.add_argument("--faults", nargs="+", choices=goodput.FAULTS)
    part.add_argument("--timeout", type=float, help=f"in place of {goodput.TIMEOUT:g} seconds")
    start = parser.add_argument_group("the start of sharing, which is printed and not recorded")
    start.add_argument("--minutes", type=float, help="play only the jobs that come in this time")
    options = parser.parse_args()
    names = " ".join(options.rows).replace(",", " ").split() or list(ROWS)
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    in_part = options.systems or options.faults or options.timeout is not None
    if in_part and names != ["goodput"]:
        parser.error("--systems, --faults and --timeout are for the row goodput alone")
    if options.timeout is not None and not options.timeout > 0:
        parser.error("--timeout must be above 0")
    if options.minutes is not None and names != ["sharing"]:
        parser.error("--minutes is for the row sharing alone")
    if options.minutes is not None and not options.minutes >= 1:
        parser.error("--minutes must be at least 1")
    if os.geteuid() != 0:
        parser.error("the benchmarks make network namespaces, so they need root")
    for variable in filter(_FOREIGN.fullmatch, list(os.environ)):
        del os.environ[variable]
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    if in_part:
        systems, faults = options.systems or goodput.SYSTEMS, options.faults or goodput.FAULTS
        try:
            for _ in range(options.rounds or 1):
                goodput.run_round(systems, faults, options.timeout or goodput.TIMEOUT)
        except Missing as error:
            sys.exit(f"goodput: {error}")
        return 0
    if options.minutes is not None:
        try:
            figures = sharing.sharing(options.rounds or 1, 60 * options.minutes)
        except Missing as error:
            sys.exit(f"sharing: {error}")
        print(table.HEADER, *table.lines(figures), sep="\n")
        return 0
    print(table.HEADER, flush=True)
    failed = [name for name in names if not run(name, options.rounds)]
    if failed:
        print(f"These rows have no result: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


def run(name: str, rounds: int | None) -> bool:
    measure, usual_rounds = ROWS[name]
    commit = kernel.run("git", "describe", "--always", "--dirty", cwd=results.ROOT, check=False)
    began = time.monotonic()
    try:
        figures = measure(rounds or usual_rounds)
    except Missing as error:
        print(f"{name}: {error}", file=sys.stderr)
        return False
    except Exception:  # noqa: BLE001 - the other rows are still worth their time
        traceback.print_exc()
        return False
    seconds = time.monotonic() - began
    results.merge(name, results.Result(commit.stdout.strip(), seconds, figures))
    print(*table.lines(figures), sep="\n", flush=True)
    print(f"{name} took {seconds:.0f} s", file=sys.stderr)
    return True


if __name__ == "__main__":
    sys.exit(main())

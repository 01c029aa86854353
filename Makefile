# Every target does its own set-up. docs/development.md says which need root.
PYTHON ?= python3
SEEDS ?= 300
BIN := .venv/bin
ON_A_LAPTOP := nodeagent/nodeagentctl.py nodeagent/*/cli.py \
	$(addprefix nodeagent/,client cloud ctl provision ssh ray/cli ray/launcher)
# They use no real clock and much CPU, so `make test` has no time for them.
SIMULATED := tests/sim $(patsubst %,tests/schedule/test_%.py,black_holes cost random_events) \
	$(patsubst %,tests/pools/test_%.py,cloud properties)

# Tests and the demo start hundreds of Python processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-sim test-system sim fuzz lint clean

demo: .venv/has-nodeagent
	@$(BIN)/nodeagent demo $(if $(KEEP),--keep)

# By file and in order, so that the agents' long waits come first and none is left for the end.
test: .venv/has-test
	$(BIN)/python -m pytest -n 5 --dist loadfile --no-loadscope-reorder \
		$(addprefix --ignore=,$(SIMULATED)) $(ARGS)

test-sim: .venv/has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal $(SIMULATED) $(ARGS)

test-system: .venv/has-test .venv-ray/has-ray .venv-jupyter/has-jupyter
	tests/system/install-needs
	$(BIN)/python -m pytest -n 3 --dist loadgroup tests/system $(ARGS)

sim: .venv/has-nodeagent
	$(BIN)/python -m tests.sim --seeds $(SEEDS) --jobs $$(nproc) $(ARGS)

fuzz: .venv/has-test .venv/has-fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/mypy --strict --platform darwin --cache-dir .mypy_cache/darwin $(ON_A_LAPTOP)
	$(BIN)/lint-imports

clean:
	rm -rf .venv .venv-* build dist *.egg-info .*_cache .hypothesis

.venv/has-nodeagent: pyproject.toml
	@scripts/make-venv $(PYTHON) .venv
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/has-%: .venv/has-nodeagent
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

-include packaging/targets.mk tests/system/targets.mk tests/system/engines.mk bench/targets.mk

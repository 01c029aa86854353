.PHONY: bench bench-report

# make bench ONLY=submit,batch ROUNDS=1
bench: .venv/has-test .venv-ray-libraries/has-libraries
	tests/system/install-needs
	bench/install-peers
	RAY_VENV=.venv-ray-libraries $(BIN)/python -m bench $(ONLY) $(if $(ROUNDS),--rounds $(ROUNDS)) $(ARGS)

# With ONLY, just those rows' lines of the tables change.
bench-report: .venv/has-test .venv/has-bench
	$(BIN)/python -m bench.report $(ONLY)

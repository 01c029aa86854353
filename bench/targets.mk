.PHONY: bench bench-report

ifeq ($(ONLY),goodput)
# It needs no Docker, Ray or other peer. TORCH_VENV may name a venv that has torch already.
bench: .venv/has-test $(if $(TORCH_VENV),,.venv-torch/has-torch)
	scripts/apt-needs iproute2 util-linux $$(packaging/deb/build-needs)
	bench/install-peers slurm
	$(BIN)/python -m bench goodput $(if $(ROUNDS),--rounds $(ROUNDS)) $(ARGS)
else ifeq ($(ONLY),sharing)
bench: .venv/has-test
	scripts/apt-needs iproute2 util-linux $$(packaging/deb/build-needs)
	bench/install-peers slurm
	$(BIN)/python -m bench sharing $(if $(ROUNDS),--rounds $(ROUNDS)) $(ARGS)
else ifeq ($(ONLY),laptop)
bench: .venv/has-test
	scripts/apt-needs iproute2 nftables util-linux openssh-client openssh-server
	$(BIN)/python -m bench laptop $(if $(ROUNDS),--rounds $(ROUNDS)) $(ARGS)
else
# make bench ONLY=submit,batch ROUNDS=1
bench: .venv/has-test .venv-ray-libraries/has-libraries
	tests/system/install-needs
	bench/install-peers
	RAY_VENV=.venv-ray-libraries TORCH_VENV=.venv-ray-libraries \
		$(BIN)/python -m bench $(ONLY) $(if $(ROUNDS),--rounds $(ROUNDS)) $(ARGS)
endif

# With ONLY, just those rows' lines of the tables change.
bench-report: .venv/has-test .venv/has-bench
	$(BIN)/python -m bench.report $(ONLY)

TORCH := torch==2.13.0
# Later ones on PyPI are built for CUDA 13, which needs driver 580 and leaves out the V100.
CUDA_TORCH := torch==2.10.0
TRAINERS := transformers==5.27.* accelerate==1.16.* lightning==2.6.*
RAY := ray[default]==2.61.*
MOTO := moto[ec2]==5.2.*
JUPYTER := jupyterlab==4.*
RAY_LIBRARIES := ray[serve,train,tune]==2.61.*

.PHONY: test-cloud test-torch test-gpu test-trainers test-ray-libraries test-browser browser-needs chaos soak

# Apart from test-system, since torch is a large download.
test-torch: .venv/has-test .venv-torch/has-torch
	tests/system/install-needs
	TORCH_VENV=.venv-torch $(BIN)/python -m pytest tests/system/torch_jobs $(ARGS)

.venv-torch/has-torch: tests/system/targets.mk
	@scripts/make-venv $(PYTHON) .venv-torch
	.venv-torch/bin/python -m pip install --quiet '$(TORCH)'
	@touch $@

# It also downloads a model of 340 MB from Hugging Face.
test-trainers: .venv/has-test .venv-trainers/has-trainers
	tests/system/install-needs
	TRAINERS_VENV=.venv-trainers $(BIN)/python -m pytest tests/system/torch_jobs/test_trainers.py $(ARGS)

.venv-trainers/has-trainers: tests/system/targets.mk
	@scripts/make-venv $(PYTHON) .venv-trainers
	.venv-trainers/bin/python -m pip install --quiet '$(TORCH)' $(TRAINERS)
	@touch $@

# Apart from test-system, since Chromium is a large download. ARGS='-m variant' runs the rest.
test-browser: .venv/has-test browser-needs
	$(BIN)/python -m pytest tests/browser -m 'not variant' $(ARGS)

browser-needs:
	scripts/apt-needs chromium fonts-dejavu-core iproute2 nftables util-linux

# make chaos ARGS='all --minutes 20'
chaos: .venv/has-test
	tests/system/install-needs
	$(BIN)/python -m tests.system.chaos $(or $(ARGS),all)

soak: .venv/has-test .venv-ray/has-ray
	tests/system/install-needs
	SOAK_ROUNDS=219 $(BIN)/python -m pytest -s tests/system/ray/test_restarts.py -k killed $(ARGS)

.venv-ray/has-ray: tests/system/targets.mk
	@scripts/make-venv $(PYTHON) .venv-ray
	.venv-ray/bin/python -m pip install --quiet '$(RAY)' boto3
	@touch $@

.venv-moto/has-moto: tests/system/targets.mk
	@scripts/make-venv $(PYTHON) .venv-moto
	.venv-moto/bin/python -m pip install --quiet '$(MOTO)' flask flask-cors
	@touch $@

.venv-azure/has-azure: nodeagent/cloud/libraries.py .venv/has-nodeagent
	@scripts/make-venv $(PYTHON) .venv-azure
	$(BIN)/python -c 'from nodeagent.cloud.libraries import *; print(*REQUIREMENTS["azure"], sep="\n")' | \
		.venv-azure/bin/python -m pip install --quiet --requirement /dev/stdin
	@touch $@

# Azure's libraries are a large download, and only tests that are marked `variant` use them.
test-system: .venv-moto/has-moto $(if $(findstring not variant,$(ARGS)),,.venv-azure/has-azure)

# `up` on a stand-in for each cloud. CI runs only what is not marked `variant`.
test-cloud: .venv/has-test .venv-ray/has-ray .venv-moto/has-moto .venv-azure/has-azure
	tests/system/install-needs
	$(BIN)/python -m pytest tests/system/cloud $(ARGS)

.venv-jupyter/has-jupyter: tests/system/targets.mk
	@scripts/make-venv $(PYTHON) .venv-jupyter
	.venv-jupyter/bin/python -m pip install --quiet '$(JUPYTER)'
	@touch $@

# Apart from test-system, since it needs torch.
test-ray-libraries: .venv/has-test .venv-ray-libraries/has-libraries
	tests/system/install-needs
	RAY_VENV=.venv-ray-libraries $(BIN)/python -m pytest tests/system/ray/test_libraries.py $(ARGS)

.venv-ray-libraries/has-libraries: tests/system/targets.mk
	@scripts/make-venv $(PYTHON) .venv-ray-libraries
	.venv-ray-libraries/bin/python -m pip install --quiet '$(RAY)' '$(RAY_LIBRARIES)' '$(TORCH)'
	@touch $@

# For a machine with an NVIDIA GPU. It needs no root. TORCH_VENV=FOLDER uses that venv's torch,
# GPUS=2,3 picks the GPUs, and REHEARSE=1 needs none.
test-gpu: GPU_VENV = $(if $(REHEARSE),.venv-torch,.venv-gpu)
test-gpu:
	@$(if $(REHEARSE),,tests/gpu/require-gpu)
	@$(MAKE) --no-print-directory .venv/has-test $(if $(TORCH_VENV),,$(GPU_VENV)/has-torch)
	TORCH_VENV='$(or $(TORCH_VENV),$(GPU_VENV))' $(BIN)/python -m pytest -v -rs tests/gpu $(ARGS)

.venv-gpu/has-torch: tests/system/targets.mk
	@scripts/make-venv $(PYTHON) .venv-gpu
	.venv-gpu/bin/python -m pip install '$(CUDA_TORCH)'
	@touch $@

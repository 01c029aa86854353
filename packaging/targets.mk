# Only the command line sets these, since such names are common in the environment.
DIST = dist
VERSION =
KEY =
URL =
STANDALONE =

.PHONY: deb deb-standalone standalone-pins apt-repo test-debian test-cgroup-v2

# make deb [VERSION=1.2.3] [STANDALONE=yes|no]. With neither, that package is built where it can be.
deb:
	scripts/apt-needs $$(packaging/deb/build-needs)
	packaging/deb/build '$(DIST)' '$(VERSION)'
	@obstacle=$$(packaging/standalone/obstacle); \
	if [ -z '$(STANDALONE)' ] && [ -n "$$obstacle" ]; then \
		echo "Left out nodeagent-standalone, for hosts whose Python is older than 3.11: $$obstacle." >&2; \
	elif [ '$(STANDALONE)' != no ]; then \
		$(MAKE) --no-print-directory deb-standalone; \
	fi

# From the ordinary package that is in DIST.
deb-standalone: build/standalone-runtime
	packaging/standalone/build '$(DIST)' $<

build/standalone-runtime: $(addprefix packaging/standalone/,runtime licences.py pins/*)
	scripts/apt-needs binutils
	packaging/standalone/runtime $@

standalone-pins: .venv/has-nodeagent
	$(BIN)/python packaging/standalone/pin.py amd64 arm64

# make apt-repo KEY=ID [URL=WHERE_IT_WILL_BE_SERVED]
apt-repo: deb
	scripts/apt-needs apt-utils gnupg
	packaging/deb/publish '$(DIST)' '$(KEY)' '$(URL)'

# With no index, pip fails unless the distribution's libraries meet pyproject.toml.
test-debian:
	scripts/apt-needs $$(packaging/deb/build-needs) python3-build python3-hypothesis python3-pytest \
		python3-pytest-timeout python3-pytest-xdist python3-venv python3-wheel
	test -x .venv-debian/bin/pip || /usr/bin/python3 -m venv --system-site-packages .venv-debian
	.venv-debian/bin/python -s -m pip install --quiet py-spy  # Debian 12 has none.
	.venv-debian/bin/python -s -m pip install --quiet --no-index --no-build-isolation \
		--editable '.[test]'
	PYTHONNOUSERSITE=1 .venv-debian/bin/python -m pytest -n 4 $(ARGS)

# make test-cgroup-v2 [GUESTS=trixie]. Emulation takes minutes, so CI leaves it out.
test-cgroup-v2: .venv/has-test
	tests/system/install-needs
	scripts/apt-needs qemu-system-x86
	GUESTS='$(or $(GUESTS),bookworm trixie)' $(BIN)/python -m pytest \
		tests/system/packaged/test_limits.py $(ARGS)

# The newest Python that torch and onnxruntime are built for, or else the system's.
PYTHON ?= $(shell command -v python$(file < .python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: venv demo test system-test deploy-test deb bundle lint proto \
	bench bench-scale bench-local bench-dashboard bench-endurance

venv: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[server,lab,dev]'
	touch $@

demo: venv
	$(BIN)/mecfl demo

test: venv
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# These need root, and the Debian packages that .ci/run installs.
system-test: venv
	$(BIN)/pytest -m system --ignore tests/deployment

# Every package, board and way to install. These also need lintian, ansible-core and micromamba.
deploy-test: venv
	$(BIN)/pytest -m system tests/deployment

.venv-packaging/installed:
	$(PYTHON) -m venv .venv-packaging
	.venv-packaging/bin/pip install --quiet --upgrade pip
	touch $@

DEBS ?= edge-agent:arm64 edge-agent:amd64 mec-server:$(shell dpkg --print-architecture)
DEB_PYTHON ?= 3.11

deb: .venv-packaging/installed
	.venv-packaging/bin/python packaging/build.py --python $(DEB_PYTHON) $(DEBS)

bundle: .venv-packaging/installed
	.venv-packaging/bin/python packaging/build.py \
		$(or $(BOARD),$(error set BOARD to one or more names from packaging/boards.txt))

lint: venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The stubs of this old compiler import on every protobuf that a board may have. It is built for
# Python 3.13 at most.
PROTOC_PYTHON ?= python3.13

proto: venv
	$(PROTOC_PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.70.0
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. \
		proto/mec_core/wire/v1/*.proto
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto --plugin=$(BIN)/protoc-gen-mypy_grpc \
		--grpc_python_out=. --mypy_grpc_out=only_sync,quiet:. \
		$(filter-out %/agent.proto,$(wildcard proto/mec_core/wire/v1/*.proto))

# Benchmarks run in a network namespace of their own, which has loopback and nothing else.
ISOLATED := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/python

.venv-flower/installed:
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install --quiet --constraint constraints.txt flwr torch
	touch $@

# DATA names a directory of MNIST. Without it, the images are synthetic, and two parts are skipped.
bench: venv .venv-flower/installed
	$(ISOLATED) -m benchmarks.performance.round_time --flower .venv-flower/bin/python $(if $(DATA),--data $(DATA))
	$(ISOLATED) -m benchmarks.performance.job_start
ifdef DATA
	$(ISOLATED) -m benchmarks.performance.shaped_link --flower .venv-flower/bin/python --data $(DATA)
	$(ISOLATED) -m benchmarks.quality.privacy $(DATA) hundred --store /dev/null
endif

bench-scale: venv
	$(ISOLATED) -m benchmarks.performance.scalability

bench-local: venv
	$(ISOLATED) -m benchmarks.performance.single_host $(or $(DATA),$(error set DATA to a directory of MNIST))

bench-dashboard: venv
	$(ISOLATED) -m benchmarks.performance.dashboard

bench-endurance: venv
	$(ISOLATED) -m benchmarks.reliability.chaos 200
	$(ISOLATED) -m benchmarks.reliability.soak 5000

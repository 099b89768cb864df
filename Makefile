# Each target makes the virtual environment that it needs. Python 3.11 or newer is all it takes.
# ARGS goes to the program that a target runs, as in: make test ARGS="-k tape"

PYTHON ?= python3
NEWEST ?= python3.14
ARGS ?=

# How many test files run at once. Tests often wait, so three keep two cores busy. With 0, all run
# in one process, as a debugger needs.
JOBS ?= 3
# A file's tests share daemons, so they stay together.
PYTEST = $(<D)/bin/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

# Without cached bytecode, every process compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# Generated code refuses a protobuf runtime older than its generator, so the generator stays old.
PROTO_TOOLS := grpcio-tools==1.76.0 mypy-protobuf==5.1.0

# Most modules of the dependencies are never imported, so each is compiled on first use.
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile

# Slurm and Ray run in namespaces of their own, and it takes root to make those.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
BESIDE = $(AS_ROOT) $(<D)/bin/python -m tests.clusters
APT_INSTALL := $(AS_ROOT) apt-get update --quiet && $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive \
	apt-get install --yes --quiet --no-install-recommends

.PHONY: demo-slurm demo-ray test-clusters slurm-programs iproute2
.PHONY: help demo test test-slow test-mesh test-oldest test-newest chaos lint format api protos check-protos bench clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

demo: .venv-demo/ready ## Train a digit classifier across two worker processes
	.venv-demo/bin/python examples/digits.py

demo-slurm: .venv-demo/ready slurm-programs iproute2 ## The same, as a job on a one-node Slurm
	$(BESIDE) slurm sbatch --wait examples/digits.sbatch

demo-ray: .venv-clusters/ready iproute2 ## The same, on a local Ray
	$(BESIDE) ray python examples/digits.py --on ray

test: .venv-test/ready ## Run the tests
	$(PYTEST) $(ARGS)

test-slow: .venv-test/ready ## Run the tests that take long, or gigabytes of memory
	$(PYTEST) -m slow --timeout 600 $(ARGS)

test-mesh: .venv-test/ready ## Run the array, NumPy and derivative tests on a mesh of three
	$(PYTEST) --on-mesh tests/array tests/numpy tests/autodiff tests/nn $(ARGS)

test-oldest: .venv-oldest/ready ## Run the tests on the oldest dependencies that are admitted
	$(PYTEST) $(ARGS)

test-newest: .venv-newest/ready ## Run the tests on the newest Python, which NEWEST names
	$(PYTEST) $(ARGS)

test-clusters: .venv-clusters/ready slurm-programs iproute2 ## Run the tests on a real Slurm and Ray
	$(BESIDE) --nodes 2 slurm pytest -p no:cacheprovider tests/clusters/on_slurm.py $(ARGS)
	$(BESIDE) ray pytest -p no:cacheprovider tests/clusters/on_ray*.py $(ARGS)

chaos: .venv-test/ready ## Run random programs under random kills, freezes and cuts
	.venv-test/bin/python -m tests.chaos $(ARGS)

lint: .venv-lint/ready ## Check style, types and the direction of imports
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

format: .venv-lint/ready ## Sort imports and format the code
	.venv-lint/bin/ruff check --select I --fix .
	.venv-lint/bin/ruff format .

api: .venv-test/ready ## Write the API reference and the listing of public names
	.venv-test/bin/python -m tests.api

protos: .venv-protos/ready ## Generate the Python code for the .proto files
	.venv-protos/bin/python protos/generate.py

check-protos: .venv-protos/ready ## Fail if that code is stale
	rm -rf .venv-protos/fresh
	cp -R protos .venv-protos/fresh
	find .venv-protos/fresh -type f -name '*_pb2*' -delete
	.venv-protos/bin/python .venv-protos/fresh/generate.py
	diff -ru -x __pycache__ protos .venv-protos/fresh

bench: .venv-bench/ready ## Measure Farhand beside its peers
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean: ## Remove the environments and caches
	rm -rf .venv-* .hypothesis .*_cache dist

slurm-programs:
	@test -x /usr/sbin/slurmd -a -x /usr/sbin/slurmctld -a -x /usr/bin/sbatch || \
		{ $(APT_INSTALL) munge slurm-client slurmctld slurmd; }

iproute2:
	@command -v ip >/dev/null || { $(APT_INSTALL) iproute2; }

# Each of these environments is named after the extra that it installs.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable '.[$*]'
	touch $@

.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable '.[test]'
	touch $@

.venv-newest/ready: pyproject.toml
	$(NEWEST) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable '.[test]'
	touch $@

.venv-protos/ready: Makefile
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) $(PROTO_TOOLS)
	touch $@

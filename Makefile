# Each target makes the virtual environment that it needs. Python 3.11 or newer is all it takes.
# ARGS goes to the program that a target runs, as in: make test ARGS="-k tape"

PYTHON ?= python3
ARGS ?=

# Generated code refuses a protobuf runtime older than its generator, so the generator stays old.
PROTO_TOOLS := grpcio-tools==1.76.0 mypy-protobuf==5.1.0

PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: help demo test test-slow chaos lint format protos check-protos bench clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

demo: .venv-demo/ready ## Train a digit classifier across two worker processes
	.venv-demo/bin/python examples/digits.py

test: .venv-test/ready ## Run the tests
	.venv-test/bin/python -m pytest $(ARGS)

test-slow: .venv-test/ready ## Run the tests that take long, or gigabytes of memory
	.venv-test/bin/python -m pytest -m slow $(ARGS)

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

# Each of these environments is named after the extra that it installs.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable '.[$*]'
	touch $@

.venv-protos/ready: Makefile
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) $(PROTO_TOOLS)
	touch $@

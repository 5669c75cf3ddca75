# Every target sets up what it needs, in .venv and .envs. docs/contribute/contributing.md has the details.

PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/installed
# Two processes, each of which takes a file of tests at a time.
PARALLEL := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo check test coverage lint bench setup clean

# `make demo ARGS=--check` checks the result and exits.
demo: $(VENV)
	@$(BIN)/python scripts/environments.py tf-newest
	$(BIN)/python examples/demo.py $(ARGS)

# The unit tests, which need only .venv. Half of their time is waiting, so four processes suit two cores.
check: $(VENV)
	$(BIN)/pytest --unit --quiet --numprocesses 4 --dist worksteal $(ARGS)

# `make test ARGS='tests/trace -x'` passes arguments to pytest.
test: setup
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The same, and then the lines that no test ran. It fails below the floor in pyproject.toml.
coverage: setup
	rm -rf build/coverage && mkdir -p build/coverage
	@# Some tests run profsync as another user.
	chmod 1777 build/coverage
	$(BIN)/coverage run -m pytest $(PARALLEL) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ARGS=NAME` runs one benchmark.
bench: setup
	@scripts/services.sh peers
	$(BIN)/python -m benchmarks --json build/benchmarks.json $(ARGS)

setup: $(VENV)
	@scripts/services.sh tests & $(BIN)/python scripts/environments.py; status=$$?; wait; exit $$status

clean:
	rm -rf .venv .envs build

$(VENV): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("profsync needs Python 3.10 or later: name one, as in make PYTHON=python3.11")'
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --editable '.[cloud,k8s]' --group dev
	@touch $@

BIN := .venv/bin

.PHONY: demo test test-slow lint docs notebooks benchmark experiments python

demo: .venv/installed
	$(BIN)/repjax scaling --out runs/demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# In two parts, since a process can hold only so much compiled code.
SHARD ?= 1/1
FIRST := tests/engines tests/gradients tests/policies
test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow --shard $(SHARD) $(FIRST)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow --shard $(SHARD) $(addprefix --ignore=,$(FIRST))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict --quiet

notebooks: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter-execute notebooks/*.ipynb

benchmark: .venv/installed-dev
	for name in throughput plain_jax costs forecasts parallel arrivals identification gradients beliefs cells eager growth planning ratings; do \
		$(BIN)/python experiments/benchmarks/$$name.py || exit; done

experiments: .venv/installed-dev demo
	cp runs/demo/figures/scaling.png docs/figures/
	for script in experiments/[a-z]*.py; do $(BIN)/python $$script || exit; done

python:
	@PYTHON="$(PYTHON)" sh scripts/create_venv.sh

.venv/installed: pyproject.toml | python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ .venv/installed

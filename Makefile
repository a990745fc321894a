PYTHON ?= python3
PINNED := $(shell sed -n 's/^torch==//p' constraints.txt)
TORCH ?= $(PINNED)
# Another torch gets an environment of its own.
VENV := $(if $(filter $(PINNED),$(TORCH)),.venv,.venv-torch-$(TORCH))
BIN := $(VENV)/bin

.PHONY: install train test lint docs

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	sed 's/^torch==.*/torch==$(TORCH)/' constraints.txt > $(VENV)/constraints.txt
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt --editable '.[examples,dev,docs]'
	touch $@

train: install
	$(BIN)/python examples/multiagent/mappo_ippo.py $(ARGS)

test: install
	$(BIN)/pytest --quiet --numprocesses 2 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# From scratch, because Sphinx does not repeat the warnings of a page that has not changed.
docs: install
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site --doctree-dir build/docs/.doctrees docs build/docs
	@echo "Open build/docs/index.html"

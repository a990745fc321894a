PYTHON ?= python3
PINNED := $(shell sed -n 's/^torch==//p' constraints.txt)
TORCH ?= $(PINNED)
# Another torch gets an environment of its own.
VENV := $(if $(filter $(PINNED),$(TORCH)),.venv,.venv-torch-$(TORCH))
BIN := $(VENV)/bin
# The oldest supported torchrl and tensordict lie in a folder that goes before the environment's on the path.
OLDEST ?= torchrl==0.11.0 tensordict==0.11.0
OLDEST_FOLDER := .venv-$(subst $() ,-,$(subst ==,-,$(OLDEST)))
# Each loss's formula and contract, and the ways to call torchrl's modules. It is what fits into CI's time.
OLDEST_TESTS ?= test/formulas test/objectives/test_contract.py test/objectives/test_transitions.py \
	test/compat/test_patch.py test/compat/test_versions.py test/test_internals.py \
	$(addprefix test/networks/test_,zoo.py calling.py ordinary_call.py policies.py targets.py)

# What `make test-quick` runs: every loss's formula, contract and example, and the core of each layer.
QUICK_TESTS := rlcore test/formulas test/objectives/value test/objectives/test_contract.py test/compat/test_parity.py \
	test/test_internals.py test/test_structure.py $(addprefix test/batch/test_,flags.py games.py order.py) \
	$(addprefix test/networks/test_,ordinary_call.py recurrent.py replicas.py targets.py) \
	$(addprefix test/training/test_,checkpoint.py learner.py stored.py)

.PHONY: install train test test-quick test-oldest test-oldest-all lint docs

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
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(ARGS)

test-quick:
	$(MAKE) test ARGS="$(QUICK_TESTS) $(ARGS)"

$(OLDEST_FOLDER)/installed: | install
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST_FOLDER) $(OLDEST)
	touch $@

test-oldest: $(OLDEST_FOLDER)/installed
	PYTHONPATH=$(CURDIR)/$(OLDEST_FOLDER) $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(OLDEST_TESTS) $(ARGS)

# The examples need the tested versions, and so do the networks in these docstrings.
test-oldest-all:
	$(MAKE) test-oldest OLDEST_TESTS="$(addprefix --ignore=,test/examples $(patsubst %,rlcore/objectives/%.py,imitation/diffusion_bc imitation/fql world_models/tdmpc2))"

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

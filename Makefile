# demo              run a 2-node task on this machine
# test              the tests that need no cluster
# test-cluster      those on Slurm 24.11, or on the one in PQ_TEST_SLURM: 22.05 or 26.05
# test-cluster-old  the core of those, on Slurm 22.05
# test-parity       the same scripts under Slurm itself and under pq
# test-pbs          the cluster and parity tests on the OpenPBS install that PBS_EXEC names
# test-sweeps       the simulator on many more seeds
# test-engines      AiiDA, Dask, Hydra, joblib, Parsl, Snakemake and tools that speak Slurm, on the wheel
# test-torch        real torchrun on Slurm, with PyTorch in an environment of its own
# bench             pq beside its peers; BENCH="peers data scale cluster thrift" chooses what runs
# lint              ruff, mypy and import-linter
#
# Tests on Slurm need root, cgroup v1 and `tests/cluster/slurm-lab install`.

PYTHON ?= python3
VENV ?= .venv
TESTS ?= tests
JOBS ?= 4
PQ_TEST_SLURM ?= 24.11
TORCH ?= $(VENV)-torch
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# Without bytecode, each process of each pytest run would compile all the tests again.
unexport PYTHONDONTWRITEBYTECODE

ENGINES := $(VENV)-engines
ENGINES_INSTALL := $(ENGINES)/bin/python -m pip install --quiet --disable-pip-version-check

# Most tests wait on processes, so more of them run at once than a small machine has cores.
# They are handed out one by one, which keeps the slow ones at the start.
SPREAD := -n $(JOBS) --dist load --maxschedchunk 1 -rfEs
ON_SLURM = PQ_TEST_REQUIRE_CLUSTER=1 PQ_TEST_SLURM=$(PQ_TEST_SLURM)
GET_SLURM = LAB_SLURM=$(PQ_TEST_SLURM) tests/cluster/slurm-lab get

.PHONY: demo test test-cluster test-cluster-old test-parity test-sweeps test-torch test-engines
.PHONY: test-pbs bench lint

demo: $(VENV)/.installed
	@PATH="$(abspath $(BIN)):$$PATH" bash examples/demo/run.sh

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(SPREAD) -m "not sweep and not cluster" $(TESTS)

test-cluster: $(VENV)/.installed-dev
	$(GET_SLURM)
	$(ON_SLURM) $(BIN)/pytest $(SPREAD) -m cluster $(TESTS)

test-cluster-old: PQ_TEST_SLURM = 22.05
test-cluster-old: $(VENV)/.installed-dev
	$(GET_SLURM)
	$(ON_SLURM) $(BIN)/pytest $(SPREAD) -m core $(TESTS)

test-parity: $(VENV)/.installed-dev
	$(GET_SLURM)
	$(ON_SLURM) $(BIN)/pytest $(SPREAD) --dist loadgroup tests/parity

# One run after the other, as the parity tests share two labs.
test-pbs: $(VENV)/.installed-dev
	@test -x "$(PBS_EXEC)/sbin/pbs_server" || { echo "Set PBS_EXEC to an OpenPBS install, the folder with sbin/pbs_server." >&2; exit 2; }
	$(BIN)/pytest $(SPREAD) tests/pbs
	$(BIN)/pytest -rfEs tests/parity/test_qsub.py

test-sweeps: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist worksteal -rfEs -m sweep tests/simulation

# Not editable: the engines must find their plugins where the wheel puts them.
test-engines: $(ENGINES)/.installed
	$(ENGINES_INSTALL) --force-reinstall --no-deps .
	$(ENGINES)/bin/mypy --cache-dir $(ENGINES)/mypy-cache pilot/integrations/*.py
	$(ENGINES)/bin/pytest $(SPREAD) tests/engines

test-torch: $(TORCH)/.installed
	$(GET_SLURM)
	$(ON_SLURM) $(TORCH)/bin/pytest -rfEs tests/torch

# Not editable, since it is the installed wheel that is measured.
bench: $(VENV)-bench/.installed
	$(VENV)-bench/bin/pip install --quiet --disable-pip-version-check --force-reinstall --no-deps .
	$(VENV)-bench/bin/python tests/benchmarks/run.py $(BENCH)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("pq needs Python 3.10 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.installed

# Snakemake needs Python 3.11 or newer. The tests compile the few files that they import.
$(ENGINES)/.installed: pyproject.toml
	$(PYTHON) -m venv $(ENGINES)
	$(ENGINES_INSTALL) --no-compile '.[dev,aiida,hydra,joblib,parsl,snakemake]' 'dask[array]' pandas scikit-learn \
		dask-jobqueue psij-python snakemake-executor-plugin-slurm submitit
	@touch $@

$(TORCH)/.installed: pyproject.toml
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet --disable-pip-version-check --editable '.[dev]' torch==2.13.0
	@touch $@

$(VENV)-bench/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)-bench
	$(VENV)-bench/bin/pip install --quiet --disable-pip-version-check . \
		hyperqueue parsl distributed dask-jobqueue numpy
	@touch $@

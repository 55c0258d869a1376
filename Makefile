PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# More requirements for a new environment, such as scikit-learn==1.9.*
PINS :=
RUNTIME := .venv-onnxruntime

.PHONY: demo wheel kernels test onnxruntime conformance lint format bench

demo: $(VENV)/installed
	$(BIN)/bagwood demo

# A wheel in dist/ with machine code for every kernel.
wheel: $(VENV)/installed
	BAGWOOD_PRECOMPILE=all $(BIN)/python -m pip wheel --disable-pip-version-check --no-deps --wheel-dir dist .

# On all cores, where the tests would compile on one. Bytecode speeds up their subprocesses.
kernels: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/bagwood compile

test: kernels onnxruntime
	$(BIN)/pytest $(ARGS)

# ONNX Runtime has no build for Python 3.15, so the tests of exports run it in an environment of its
# own, and skip it if there is none. pyenv's python3.14 refuses to run unless it is selected.
onnxruntime:
	@test -f $(RUNTIME)/installed || { \
		PYENV_VERSION=3.14 python3.14 -m venv --clear $(RUNTIME) \
		&& $(RUNTIME)/bin/python -m pip install --quiet --disable-pip-version-check onnxruntime \
		&& touch $(RUNTIME)/installed; \
	} || echo "Skipping the tests in ONNX Runtime, which needs python3.14 on the PATH."

# scikit-learn's own tests of forests, trees and bagging, on our classes.
conformance: kernels
	PYTHONPATH=tests/conformance:tests/support $(BIN)/pytest -c /dev/null --rootdir . -q -p swap $(ARGS) --pyargs \
		sklearn.ensemble.tests.test_forest sklearn.ensemble.tests.test_iforest \
		sklearn.ensemble.tests.test_bagging \
		sklearn.tree.tests.test_tree sklearn.tree.tests.test_monotonic_tree

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench:
	$(if $(DATA),,$(error Name the folder of data sets: make bench DATA=dir))
	$(PYTHON) benchmarks/run.py --data "$(DATA)"

# An interrupted pip can leave a half-written package that it later takes for installed.
# So `intact` is absent while pip runs, and an environment without it is made afresh.
define install
	test -f $(VENV)/intact || $(PYTHON) -m venv --clear $(VENV)
	rm -f $(VENV)/intact
	BAGWOOD_PRECOMPILE=none \
		$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '$(1)' \
		$(foreach pin,$(PINS),'$(pin)')
	touch $(VENV)/intact $(VENV)/installed $@
endef

$(VENV)/installed: pyproject.toml $(VENV)/intact
	$(call install,.)

$(VENV)/installed-dev: pyproject.toml $(VENV)/intact
	$(call install,.[dev])

# No recipe: while the file is absent, make takes all that depends on it as out of date.
$(VENV)/intact:

# Each target sets up .venv as far as it needs to.
PYTHON ?= python3
# The release that flcs is tested with. It goes in first, so that the extras do not pull in another.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/server.done
	$(BIN)/flcs-server demo

test: .venv/dev.done
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 $(ARGS)

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/torch.done:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)"
	touch $@

.venv/%.done: pyproject.toml .venv/torch.done
	$(BIN)/pip install -e ".[$*]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test thorough quick lint docs pictures examples benchmarks gpu-check

run: $(INSTALLED)
	$(BIN)/streamlit run app.py

test: $(INSTALLED)-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not thorough"

thorough: $(INSTALLED)-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

quick: $(INSTALLED)-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not real and not slow"

docs: $(INSTALLED)
	$(BIN)/python tools/make_docs.py

# mypy finds the package `lesion` through a link to the checkout's root.
lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typing && ln -sfn .. .typing/lesion
	$(BIN)/mypy -p lesion.core -p lesion.ui
	$(BIN)/mypy --scripts-are-modules --explicit-package-bases $(addprefix .typing/lesion/,app.py $(wildcard pages/*.py tools/*.py benchmarks/*.py))
	$(BIN)/lint-imports --no-cache

pictures: $(INSTALLED)-dev
	$(BIN)/python tools/make_pictures.py

examples: $(INSTALLED)
	$(BIN)/python tools/make_examples.py

benchmarks: $(INSTALLED) .venv-peers/installed
	$(BIN)/python -m benchmarks.compare

# For a GPU. Without one, it runs a smaller model on the CPU.
gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check

.venv-peers/installed: benchmarks/requirements.txt
	test -x .venv-peers/bin/python || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -r benchmarks/requirements.txt
	touch $@

$(INSTALLED): requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(INSTALLED)-dev: $(INSTALLED) requirements-dev.txt
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@

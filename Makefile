BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint bench gpu docs

install: $(INSTALLED)

.venv/pyvenv.cfg .venv-bob/pyvenv.cfg: .python-version
	@python=$$(scripts/find_python.sh) && "$$python" -m venv --clear $(@D)

$(INSTALLED): pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps "openvino>=2026.5,<2027"  # tests the ONNX file; its dependencies hold telemetry
	touch $@

demo: install
	$(BIN)/pad simulate nir demo/nir
	$(BIN)/pad train nir data.manifest=demo/nir/manifest.csv run.dir=runs/demo-nir \
		data.image_size=112 split.test=0.2 trainer.max_epochs=5
	$(BIN)/pad simulate mwir demo/mwir
	$(BIN)/pad train mwir_svm data.manifest=demo/mwir/manifest.csv run.dir=runs/demo-mwir-svm split.test=0.2
	$(BIN)/pad train mwir data.manifest=demo/mwir/manifest.csv run.dir=runs/demo-mwir split.test=0.2

test: install
	$(BIN)/pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers are for comparison only.
.venv/.peers: $(INSTALLED)
	$(BIN)/pip install "albumentationsx>=2.7,<3"
	touch $@

# bob.pad.base pins NumPy 1, which has no build for this Python, so its dependencies are listed here.
.venv-bob/.installed: .venv-bob/pyvenv.cfg
	.venv-bob/bin/pip install --no-deps bob.pad.base==6.0.1 bob.bio.base==8.1.1 bob.measure==6.1.1
	.venv-bob/bin/pip install --no-warn-conflicts "dask[dataframe]" h5py matplotlib numba scipy
	touch $@

bench: .venv/.peers .venv-bob/.installed
	$(BIN)/python -m scripts.bench $(ONLY)

# With the host's own Python, so that it needs no network.
gpu:
	$(or $(PYTHON),python3) -m scripts.bench.gpu $(OPTIONS)

docs: install
	$(BIN)/python -m scripts.config_reference

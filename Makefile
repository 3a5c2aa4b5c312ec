PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
READY_FOR_DIFFUSION := .venv/.installed-diffusion
READY_TO_TEST := .venv/.installed-test
WEED := .venv/seaweedfs/bin/weed

# Paths reach the shell through the environment, so that no character in them means anything to it.
given = $(if $(filter command line,$(origin $(1))),$(value $(1)))
export JOB_RECIPE := $(call given,RECIPE)
export JOB_INPUT := $(call given,INPUT)
export JOB_OUTPUT := $(call given,OUTPUT)
export JOB_SHARDS := $(call given,SHARDS)
JOB_DEMO := $(call given,DEMO)
unexport RECIPE INPUT OUTPUT SHARDS DEMO

.PHONY: shards example test test-integration lint bench gpu-check

# make shards [RECIPE=job.yaml [INPUT=...] [OUTPUT=...]] [ARGS="--device cpu"]
# make shards DEMO=diffusion
# make shards DEMO=speech
shards: $(READY) $(if $(filter diffusion,$(JOB_DEMO)),$(READY_FOR_DIFFUSION))
ifneq ($(and $(JOB_DEMO),$(JOB_RECIPE)),)
	$(error give either DEMO or RECIPE)
else ifneq ($(JOB_RECIPE),)
	$(BIN)/wdsproc run "$$JOB_RECIPE" $(if $(JOB_INPUT),--input "$$JOB_INPUT") $(if $(JOB_OUTPUT),--output "$$JOB_OUTPUT") $(ARGS)
else ifneq ($(JOB_INPUT)$(JOB_OUTPUT),)
	$(error INPUT and OUTPUT need a RECIPE. `$(BIN)/wdsproc init SHARDS` prints one)
else ifeq ($(JOB_DEMO),diffusion)
	PYTHONPATH=tools $(BIN)/python -m demo shards --diffusion
	$(BIN)/wdsproc run shards/demo-diffusion.yaml $(ARGS)
else ifeq ($(JOB_DEMO),speech)
	PYTHONPATH=tools $(BIN)/python -m demo shards --speech
	$(BIN)/wdsproc run shards/demo-speech.yaml $(ARGS)
	$(BIN)/python tools/load_speech.py
else ifneq ($(JOB_DEMO),)
	$(error DEMO is diffusion or speech. Plain `make shards` runs all of the others)
else
	PYTHONPATH=tools $(BIN)/python -m demo shards
	$(BIN)/wdsproc run shards/demo.yaml $(ARGS)
	$(BIN)/wdsproc run shards/demo-motion.yaml $(ARGS)
	$(BIN)/wdsproc run shards/demo-robot.yaml $(ARGS)
	$(BIN)/wdsproc run shards/demo-videos.yaml $(ARGS)
	$(BIN)/wdsproc goal shards/demos-embedded shards/demos-goal --from dino.npy
	$(BIN)/wdsproc run shards/demo-rewards.yaml $(ARGS)
endif

# make example [SHARDS=shards/val] [ARGS="--gif first.gif"]
example: $(READY)
	$(BIN)/python tools/example_load.py $(if $(JOB_SHARDS),--shards "$$JOB_SHARDS") $(ARGS)

test: $(READY_TO_TEST)
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow' $(ARGS)

# Ray and S3 clients ask outside addresses unbidden, so these tests get a network with nothing but loopback.
test-integration: $(READY_TO_TEST) $(WEED)
	$(BIN)/pytest -n 2 -m slow
	$(BIN)/python tests/integration/fetch_models.py
	PATH="$(CURDIR)/$(dir $(WEED)):$$PATH" unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) \
		sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/pytest -n 2 --dist loadgroup tests/integration $(ARGS)

lint: $(READY_TO_TEST)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench [ARGS="run loader"]
bench: $(READY_TO_TEST)
	PYTHONPATH=tools $(BIN)/python -m bench $(ARGS)

# It needs no network, so it takes .venv if that is there, and else the Python at hand.
gpu-check:
	PYTHONPATH="$(CURDIR):$(CURDIR)/tools" $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m gpu_check $(ARGS)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(READY_FOR_DIFFUSION): requirements-diffusion.txt $(READY)
	$(BIN)/pip install --quiet -r requirements-diffusion.txt
	touch $@

$(READY_TO_TEST): requirements-test.txt $(READY_FOR_DIFFUSION)
	$(BIN)/pip install --quiet -r requirements-test.txt
	touch $@

$(WEED): | $(READY)
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/seaweedfs" --channel conda-forge seaweedfs

# Each target makes the environment that it needs, in a .venv-* folder.

PYTHON ?= python3
INSTALL = -m pip install --quiet --no-compile
PADDLE = paddlepaddle==3.3.1
TOOLS = pillow pytest
CUDA_BINDINGS = cuda-bindings nccl4py nvmath-python
# The tests that depend on the versions of PyTorch, transformers, PEFT, TRL or Triton.
VERSIONED = kernels/cuda/test_compile.py examples inputs/test_prompts.py kernels/frameworks models trainers weights
PADDLENLP := $(shell sed -n '/^paddlenlp =/,/^[^ ]/s/^  *//p' setup.cfg)

# $(call install_trainer,python,what to install). PaddleNLP and PaddleFormers ask for NumPy 1, which Python 3.13 lacks,
# and so does their fast_dataindex, which only pretraining uses. They run without it, and on NumPy up to 2.3.
ifeq ($(shell $(PYTHON) -c 'import sys; print(sys.version_info < (3, 13))'),True)
install_trainer = $(1) $(INSTALL) $(2)
else
TRAINERS = paddlenlp==% paddleformers==%
PRINT_NEEDS = import sys, importlib.metadata as m; print(*m.requires(sys.argv[1].partition("=")[0]), sep="\n")
define install_trainer
$(1) $(INSTALL) --no-deps $(filter $(TRAINERS),$(2))
$(1) -c '$(PRINT_NEEDS)' $(filter $(TRAINERS),$(2)) | grep -Ev '^(numpy|fast_dataindex)|extra ==' | \
	$(1) $(INSTALL) --no-warn-conflicts --requirement /dev/stdin 'numpy<2.4' $(filter-out $(TRAINERS),$(2))
endef
endif

# Packages are compiled as they are imported. Unless that is kept, every process that a test starts compiles them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-gpu install-paddlenlp conformance lint
.PHONY: test test-torch test-newest test-plugin test-paddlenlp test-paddleformers test-wheel

demo: .venv-paddlenlp/ready
	.venv-paddlenlp/bin/python examples/grpo.py

# Installs into the environment of $(PYTHON), beside the paddlepaddle-gpu that is already there.
demo-gpu:
	$(call install_trainer,$(PYTHON),--editable '.[cuda]' $(PADDLENLP) matplotlib)
	$(PYTHON) examples/grpo.py

install-paddlenlp:
	$(call install_trainer,$(PYTHON),$(PADDLENLP))

# The last four use a core each. Their environments are built first, because those and the wheel write one egg-info.
test: test-torch test-newest .venv-paddlenlp/ready .venv-paddleformers/ready
	$(MAKE) --jobs 2 --output-sync test-plugin test-paddlenlp test-paddleformers test-wheel

test-torch: .venv-torch/ready
	OMP_NUM_THREADS=1 .venv-torch/bin/python -m pytest -q --numprocesses 2 --dist loadfile --durations 10

# Less the slow tests on Triton's interpreter, which no user runs. In the order given, because compiling takes longest.
test-newest: .venv-newest/ready
	OMP_NUM_THREADS=1 .venv-newest/bin/python -m pytest -q --numprocesses 2 --dist loadfile --durations 10 \
		--no-loadscope-reorder -k 'not host' $(VERSIONED:%=tests/%)

# The conformance suite on a stand-in for two GCUs, less its slowest tests and most of those of the host's logic.
test-plugin: .venv-torch/ready
	OMP_NUM_THREADS=1 .venv-torch/bin/python -m pytest -q --gcu-plugin --device gcu:1 \
		-k 'not (long_prompts or smollm2 or preemption or test_generate.py or test_turns.py or test_transfer.py or killing)'

# With the Paddle that $(PYTHON) has, whose environment is left as it is: make conformance DEVICE=xpu:0
# Its pytest plug-ins stay unloaded, because .venv-conformance may hide the packages that they belong to.
conformance: .venv-conformance/ready
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=kernels:.venv-conformance \
		$(PYTHON) -m pytest -q --device "$(or $(DEVICE),$(error set DEVICE, as in xpu:0))"

test-paddlenlp test-paddleformers: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -q tests/trainers/$*

# The environment holds only what the wheel asks for, so a missing dependency shows.
test-wheel: .venv-wheel/ready
	rm -rf build dist
	.venv-wheel/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	.venv-wheel/bin/python -m pip uninstall --quiet --yes rollout
	.venv-wheel/bin/python $(INSTALL) "$$(echo dist/*.whl)[paddle]" $(PADDLE)
	cd / && "$(CURDIR)/.venv-wheel/bin/python" -I "$(CURDIR)/tests/support/check_wheel.py"
	cd / && "$(CURDIR)/.venv-wheel/bin/rollout-bench" small --device cpu --repeats 1

lint: .venv-torch/ready
	.venv-torch/bin/ruff check
	.venv-torch/bin/ruff format --check
	.venv-torch/bin/mypy

# PaddleNLP and transformers 5 need different versions of tokenizers, so they cannot share an environment.
.venv-paddlenlp/ready: setup.cfg Makefile
	$(PYTHON) -m venv $(@D)
	$(call install_trainer,$(@D)/bin/python,--editable . $(PADDLENLP) $(PADDLE) matplotlib pytest)
	touch $@

# PaddleFormers and PaddleNLP need different versions of aistudio-sdk. The newest pyarrow rejects their NumPy.
.venv-paddleformers/ready: setup.cfg Makefile
	$(PYTHON) -m venv $(@D)
	$(call install_trainer,$(@D)/bin/python,--editable . $(PADDLE) paddleformers==1.2.0 pyarrow==24.0.0 pytest)
	touch $@

# Triton goes in last, because PyTorch's CUDA builds pin a version of their own.
.venv-torch/ready: setup.cfg Makefile requirements-oldest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --editable '.[trl]' --requirement requirements-oldest.txt $(PADDLE) $(TOOLS) \
		$(CUDA_BINDINGS) pytest-xdist mypy==2.5.0 ruff==0.17.8
	$(@D)/bin/python $(INSTALL) triton==3.6.0
	touch $@

.venv-newest/ready: setup.cfg Makefile requirements-newest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --editable '.[trl]' --requirement requirements-newest.txt $(PADDLE) $(TOOLS) \
		$(CUDA_BINDINGS) pytest-xdist
	touch $@

# Some files of the suite also test the cuda backend, and import Triton for that.
.venv-conformance/ready: setup.cfg Makefile requirements-oldest.txt
	$(PYTHON) $(INSTALL) --upgrade --target $(@D) . --constraint requirements-oldest.txt $(TOOLS) \
		peft torch transformers triton
	touch $@

.venv-wheel/ready: setup.cfg Makefile
	$(PYTHON) -m venv --clear $(@D)
	touch $@

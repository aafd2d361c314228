BIN := .venv/bin
COMPILE := uv pip compile --quiet --universal --python-version 3.10 --generate-hashes --no-header
LOCK := $(COMPILE) pyproject.toml

.PHONY: try test soak test-oldest test-faults test-browser test-gpu test-system test-cluster test-programs test-vm deb lint bench bench-page screenshot setup lock clean

try: ## A few jobs compete for GPUs under a private daemon
	@tools/setup requirements.lock
	@tools/try

# These hold the core's rules to random stories.
RANDOM_STORIES := $(patsubst %,tests/core/test_%.py,invariants demands bookings_hold forecast_comes_true)
# These put real processes through races, kills, upgrades, and disks and GPUs that fail.
REAL_FAULTS := tests/crashes $(patsubst %,tests/e2e/%.py,daemon/test_limits daemon/test_recovery daemon/test_storage \
	daemon/test_upgrade gpus/test_health running/test_contention running/test_endings submitting/test_absence \
	submitting/test_setbacks submitting/test_submit_recovery suspending/test_old_release)
FAULT_TESTS := tests/simulation tests/fuzz $(REAL_FAULTS) $(RANDOM_STORIES)

test: setup ## The daemon and the client, with real processes and no GPU
	$(BIN)/pytest -n 4 $(addprefix --ignore ,$(FAULT_TESTS)) $(ARGS)

test-faults: setup ## The seeded simulation of crashes and failing disks, the fuzz tests, and real races, kills and upgrades
	$(BIN)/pytest -n 4 $(FAULT_TESTS) $(ARGS)

soak: setup ## Ten million events of simulated faults, a thousand real kills, and the fuzz tests at length
	SOAK=1 $(BIN)/pytest -s --timeout 0 tests/crashes/test_storm.py tests/simulation tests/fuzz tests/store tests/core $(ARGS)

# Between them, these use every dependency and start every kind of process that gpud has.
# Release 0.1.0's daemon is left out, since it cannot start a job on conda's Python.
OLDEST_TESTS := tests/client tests/core tests/releases tests/test_*.py tests/web/test_server.py \
	$(wildcard $(patsubst %,tests/e2e/*/test_%.py,api bad_input check daemon executor metrics nvml nvml_states replay submit watch)) \
	$(addprefix --ignore ,$(RANDOM_STORIES)) \
	--deselect tests/e2e/views/test_api.py::test_it_is_typed \
	--deselect tests/web/test_server.py::test_the_first_releases_daemon_is_shown_and_retries

test-oldest: ## Python 3.10, and the lowest allowed version of each dependency. It needs python3.10 or micromamba
	@python=$$(tools/oldest-python) && PYTHON=$$python VENV=build/oldest tools/setup requirements-oldest.lock
	EXEC=1 build/oldest/bin/pytest -n 2 $(OLDEST_TESTS) $(ARGS)

test-browser: setup ## The web page, in Chromium
	$(BIN)/pytest -n 2 -m browser $(ARGS)

test-gpu: setup ## The checks that need a real NVIDIA GPU
	$(BIN)/pytest -m gpu $(ARGS)

test-system: setup ## The package under a real systemd and sshd, on Debian 12 and 13, in containers. It needs root
	$(BIN)/python -m tests.system.packages
	$(BIN)/pytest -n 4 --timeout 600 -m system $(ARGS)

test-vm: setup ## The package on a real kernel, under QEMU: RAM, swap, processors and a power cut. It needs root
	$(BIN)/pytest --timeout 900 -m vm $(ARGS)

test-programs: setup ## PyTorch and JAX on the CPU, torchrun, accelerate, uv, conda, submitit, Hydra, Optuna and Snakemake, and gpud from a wheel. It installs them, and some need root
	@tools/programs
	@# A file's tests run in turn: their daemons would give out the same ports.
	$(BIN)/pytest -n 2 --dist loadfile --timeout 600 -m programs $(ARGS)

test-cluster: setup ## --on, against real sshd and Slurm in namespaces of their own. It needs root
	$(BIN)/pytest -n 6 --timeout 600 -m cluster $(ARGS)

deb: ## dist/gpud_*.deb, for the distribution that it is built on
	@tools/deb

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: setup ## Beside Slurm and task-spooler. It needs root
	$(BIN)/python -m benchmarks $(ARGS)

bench-page: setup ## The web page, with a long queue and a large log
	$(BIN)/python -m benchmarks.page

screenshot: setup ## Renews the README's picture, and leaves the other pages in build/shots. It needs root
	mkdir -p build/shots
	unshare --mount --uts $(BIN)/python -m tests.web.scene build/shots 300
	cp build/shots/now-wide.png docs/web.png

setup:
	@tools/setup requirements-dev.lock

lock: ## After a change of dependencies. It needs uv
	$(LOCK) -o requirements.lock
	$(LOCK) --group dev --constraint requirements.lock -o requirements-dev.lock
	$(COMPILE) --group wheel -o packaging/requirements-wheel.lock
	mkdir -p build
	uv pip compile --quiet --python-version 3.10 --resolution lowest-direct --extra executor pyproject.toml >build/lowest.txt
	$(LOCK) --group test --constraint build/lowest.txt -o requirements-oldest.lock --no-annotate

clean:
	rm -rf .venv build dist

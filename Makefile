# `make demo` and `make test` set up all that they need, in .venv. Models are cached outside the checkout.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# The tests start hundreds of processes, and each would compile everything anew.
unexport PYTHONDONTWRITEBYTECODE
SIDE_BY_SIDE := -n auto --maxprocesses 4 --dist loadfile
# Where bubblewrap goes if the system has none, and this is not root. A system's own comes first.
BUBBLEWRAP := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tierline/test-tools/bubblewrap
test quick sandbox live limits: export PATH := $(PATH):$(BUBBLEWRAP)/env/bin

.PHONY: demo enterprise test quick sandbox data eval eval-tools eval-strategies eval-search eval-knowledge eval-injection \
	support-desk live bench bench-service bench-fleet fuzz fuzz-api limits simulate lint format lock

demo: .venv/ready ## The embedded model does a small job on real files, and asks before it writes.
	@$(BIN)/python examples/demo/demo.py

enterprise: .venv/ready ## The reference deployment: a main agent and two teams' MCP servers.
	@$(BIN)/python examples/enterprise/start.py $(ARGS)

support-desk: .venv/ready ## A FastAPI application with two tenants, handoffs and a refund that needs a manager.
	@$(BIN)/python -m examples.support_desk $(ARGS)

test: lint sandbox ## Everything, with the real model.
	$(BIN)/pytest $(SIDE_BY_SIDE) -m 'not model'
	$(BIN)/pytest -m model

quick: .venv/ready sandbox ## The unit tests, in about a minute.
	$(BIN)/pytest -q $(SIDE_BY_SIDE) -m 'not slow and not model'

sandbox: ## On Linux, installs bubblewrap if it is missing, and checks that it works.
ifeq ($(shell uname),Linux)
	@command -v bwrap >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || { \
		echo "Installing bubblewrap with apt-get"; apt-get -qq update; \
		DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends bubblewrap >/dev/null || true; }
	@command -v bwrap >/dev/null || ! command -v micromamba >/dev/null || { \
		echo "Installing bubblewrap into $(BUBBLEWRAP)"; \
		micromamba create -qy -r "$(BUBBLEWRAP)" -p "$(BUBBLEWRAP)/env" -c conda-forge bubblewrap || true; }
	@command -v bwrap >/dev/null || { echo "The tests need bubblewrap. Install your system's package of that name."; exit 1; }
	@bwrap --unshare-all --unshare-user --ro-bind / / --proc /proc true || { \
		echo "The tests need bubblewrap to start. Allow unprivileged user namespaces on this system."; exit 1; }
endif

data: .venv/ready ## Recorded responses, users' files and tool retrieval, from a folder of public data.
	@test -d "$(DATA)" || { echo "Name the folder: make data DATA=FOLDER"; exit 1; }
	$(BIN)/pytest -q tests/data --data="$(DATA)"

SET ?= held-out
eval: .venv/ready ## Scores the embedded model on small file tasks. To tune, give SET=development.
	$(BIN)/tierline eval evals/tasks/files/$(SET).toml --config evals/tasks/files/tierline.toml --jobs 1 $(ARGS) || [ $$? = 1 ]

# An interrupted run goes on where it stopped. To start again, delete build/evals. Failed cases are a score, not an error.
TOOL_TASKS = evals/tasks/$(SET).toml --agent evals/tasks/shop.py:agent --jobs 1 --resume $(ARGS)
eval-tools: .venv/ready ## The tool tasks: on the embedded model's weights under plain `tools`, and then on the model itself.
	$(BIN)/python evals/baseline.py $(TOOL_TASKS) --results build/evals/$(SET)-baseline.jsonl || [ $$? = 1 ]
	$(BIN)/tierline eval $(TOOL_TASKS) --results build/evals/$(SET)-embedded.jsonl \
		--baseline build/evals/$(SET)-baseline.jsonl || [ $$? = 1 ]

eval-strategies: .venv/ready ## Tries each strategy on the embedded model.
	$(BIN)/python evals/strategies.py $(ARGS)

eval-search: .venv/ready ## Scores tool search on ToolE.
	$(BIN)/python evals/tool_search.py "$(DATA)"

eval-knowledge: .venv/ready ## Times a knowledge index of 10,000 and 100,000 chunks.
	$(BIN)/python evals/knowledge.py
	OPENBLAS_NUM_THREADS=1 $(BIN)/python evals/knowledge.py --models

# Only what its tools import: in full, it would bring five providers' SDKs.
AGENTDOJO := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tierline/test-tools/agentdojo-0.1.35
eval-injection: .venv/ready ## Replays AgentDojo's tasks and attacks through the gateway.
	@test -e "$(AGENTDOJO)/ready" || { $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps \
		--upgrade --target "$(AGENTDOJO)" agentdojo==0.1.35 deepdiff==9.3.0 orderly-set==5.5.0 docstring-parser==0.18.0 \
		email-validator==2.4.0 dnspython==2.9.2 && touch "$(AGENTDOJO)/ready"; }
	$(BIN)/python evals/injection.py "$(AGENTDOJO)" $(ARGS)

live: .venv/ready ## Checks each provider whose key is set, which costs money. For the choices, give ARGS=--help.
	@$(BIN)/python -m evals.live $(ARGS)

bench: .venv/ready ## What Tierline and its peers cost. For the choices, give ARGS=--help.
	@$(BIN)/python -m bench $(ARGS)

bench-service: .venv/ready ## A thousand streaming sessions on one server, also with a kill -9 half-way.
	$(BIN)/python evals/service.py $(ARGS)

bench-fleet: .venv/ready ## Three workers, Postgres and Temporal, each of which fails in its turn.
	$(BIN)/python evals/chaos.py $(ARGS)

fuzz-api: .venv/ready ## The HTTP API under schemathesis, for longer than the tests give it.
	FUZZ_EXAMPLES=200 $(BIN)/pytest -q --timeout 0 tests/channels/http/test_serve_command.py -k schemathesis

limits: .venv/ready sandbox ## Tries the limits of size and nesting, under caps on memory and processor time. Linux only.
	$(BIN)/python -m tests.limits.sweep $(ARGS)

simulate: .venv/ready ## 10,000 seeded histories of commands and faults, on every store. For the choices, give ARGS=--help.
	$(BIN)/python -m tests.simulation $(ARGS)

SECONDS ?= 600
fuzz: .venv/ready ## The readers of all five protocols, under atheris.
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check atheris
	@mkdir -p build/fuzz
	$(BIN)/python fuzz/replies.py build/fuzz -artifact_prefix=build/ -max_total_time=$(SECONDS) -timeout=10 -len_control=0

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/ready
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

lock: ## Needs uv.
	uv pip compile -q --universal --python-version 3.11 --no-annotate --no-header \
		--extra all --group dev pyproject.toml -o requirements.lock

.venv/ready: pyproject.toml requirements.lock
	@test -n "$(PYTHON)" || { echo "Tierline needs Python 3.11 or newer. Name yours: make PYTHON=/path/to/python"; exit 1; }
	@echo "Installing Tierline and its tools into .venv"
	@$(PYTHON) -m venv .venv
	@$(INSTALL) -r requirements.lock -e .
	@touch $@

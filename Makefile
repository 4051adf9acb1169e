# Needs only Python and make: uv goes in .tools, and installs what uv.lock lists in .venv.
PYTHON ?= python3
UV := .tools/bin/uv

.PHONY: demo test lint setup bench

demo: setup
	.venv/bin/pipeflow talk --say "What is the capital of France?" -o reply.wav

test: setup
	.venv/bin/pytest

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

setup: $(UV)
	$(UV) sync --locked --all-extras --python $(PYTHON)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv==0.14.0

# Such as: make bench ARGS="runtime tools"
bench: setup
	$(UV) run --no-sync --with 'pipecat-ai[anthropic,deepgram,google,tracing,websocket]==1.15.0' \
		--with psutil --with uvloop python -m benchmarks $(ARGS)

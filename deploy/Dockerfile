# From the top of the repository:
#   docker build -f deploy/Dockerfile -t pipeflow .
# That image serves the demo agent. For your own, build on it: see docs/operations.md.
FROM python:3.11-slim AS build
ARG EXTRAS=server,postgres,local
WORKDIR /source
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY pipeflow pipeflow
RUN python -m venv /opt/pipeflow && /opt/pipeflow/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home pipeflow
COPY --from=build /opt/pipeflow /opt/pipeflow
ENV PATH=/opt/pipeflow/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /app
EXPOSE 8000
# With no shell in between, SIGTERM reaches the server.
ENTRYPOINT ["pipeflow", "serve", "--host=0.0.0.0"]

# From the repository's root:
#   docker build --file infra/Dockerfile --target api --tag rolleval:0.1.0-api .
#   docker build --file infra/Dockerfile --target gpu --tag rolleval:0.1.0-gpu .

FROM vllm/vllm-openai:v0.32.0 AS gpu
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY rolleval /src/rolleval
# An environment of its own, since Prefect needs a newer FastAPI than the image's vLLM allows.
RUN python3 -m venv /opt/rolleval \
    && /opt/rolleval/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[ray]" \
    && useradd --create-home --uid 10001 rolleval
ENV PATH="/opt/rolleval/bin:${PATH}" HOME=/home/rolleval
USER 10001
WORKDIR /home/rolleval
ENTRYPOINT ["rolleval"]
CMD ["--help"]

FROM python:3.12.8-slim-bookworm AS api
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY rolleval /src/rolleval
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[kubernetes]" \
    && useradd --create-home --uid 10001 rolleval
ENV HOME=/home/rolleval
USER 10001
WORKDIR /home/rolleval
ENTRYPOINT ["rolleval"]
CMD ["--help"]

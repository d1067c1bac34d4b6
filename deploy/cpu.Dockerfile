# The server on a CPU. From the repository's root: docker build -f deploy/cpu.Dockerfile -t nxd-generation:cpu .
FROM python:3.12-slim-bookworm

# The kernels are compiled at the first start, for the CPU that the container finds.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/nxd-generation
COPY pyproject.toml README.md LICENSE ./
COPY src src
# PyPI's torch would bring several GB of CUDA.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu "torch>=2.8" \
    && pip install --no-cache-dir ".[server,audio,images]"

# As SageMaker wants it, which also kills a container 30 seconds after SIGTERM.
ENV NXD_SERVE_MODEL=/opt/ml/model \
    NXD_SERVE_HOST=0.0.0.0 \
    NXD_SERVE_PORT=8080 \
    NXD_SERVE_DRAIN_SECONDS=25 \
    NXD_SERVE_REQUEST_LOG=json \
    NXD_SERVE_BACKEND=cpu
EXPOSE 8080
ENTRYPOINT ["nxd-generation"]
CMD ["serve"]

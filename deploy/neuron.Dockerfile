# The server on Inferentia and Trainium. From the repository's root:
# docker build -f deploy/neuron.Dockerfile -t nxd-generation:neuron .
# AWS's image has the runtime, the compiler and neuronx_distributed of one SDK release, which must be 2.26 to 2.31.
ARG BASE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04
FROM ${BASE}

WORKDIR /opt/nxd-generation
COPY pyproject.toml README.md LICENSE ./
COPY src src
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --extra-index-url https://pip.repos.neuron.amazonaws.com ".[neuron,server,audio,images]"

# As SageMaker wants it, which also kills a container 30 seconds after SIGTERM, and allows too little time to compile.
ENV NXD_SERVE_MODEL=/opt/ml/model \
    NXD_SERVE_HOST=0.0.0.0 \
    NXD_SERVE_PORT=8080 \
    NXD_SERVE_DRAIN_SECONDS=25 \
    NXD_SERVE_REQUEST_LOG=json \
    NXD_SERVE_BACKEND=neuron \
    NXD_SERVE_ALLOW_COMPILE=false
EXPOSE 8080
ENTRYPOINT ["nxd-generation"]
CMD ["serve"]

# This file has not been run: the machines that test Submeter have no Docker engine.
#
#   docker build --tag submeter .
#   docker build --tag submeter:cuda --build-arg TORCH_BACKEND=cu132 .    # run it with --gpus all
#   docker run --init --stop-timeout 40 --publish 127.0.0.1:8000:8000 --volume submeter:/data --volume models:/cache submeter
FROM python:3.14-slim-trixie AS build
# `cpu`, or a CUDA version as uv names it. torch brings CUDA's libraries, so the host needs only the driver.
ARG TORCH_BACKEND=cpu
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 VIRTUAL_ENV=/opt/submeter
RUN pip install --no-cache-dir uv && python -m venv --without-pip "$VIRTUAL_ENV"
WORKDIR /source
COPY pyproject.toml constraints.txt ./
RUN uv pip install --torch-backend "$TORCH_BACKEND" --constraints constraints.txt \
    --requirements pyproject.toml --extra cluster
COPY README.md LICENSE ./
COPY src src
RUN uv pip install --no-deps .

FROM python:3.14-slim-trixie
ARG TORCH_BACKEND=cpu
# With CUDA, Triton compiles its kernel launchers at run time, which takes a C compiler.
# Without the empty file, Ray's head asks the clouds' metadata services where it is, even with usage reporting off.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends procps $([ "$TORCH_BACKEND" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 submeter \
    && install --directory --owner submeter --group submeter --mode 0700 /data /cache \
    && echo '{}' > /home/submeter/ray_bootstrap_config.yaml
COPY --from=build /opt/submeter /opt/submeter
ENV PATH=/opt/submeter/bin:$PATH \
    SUBMETER_DATA_DIR=/data \
    SUBMETER_CACHE_DIR=/cache/submeter \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0
USER 10001:10001
WORKDIR /home/submeter
VOLUME /data /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
CMD ["submeter", "serve", "--host", "0.0.0.0"]

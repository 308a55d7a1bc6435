# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t tokenmill:cpu .
#   docker build -f docker/Dockerfile --target cuda -t tokenmill:cuda .

FROM python:3.15-slim AS base
ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_CONSTRAINT=/opt/constraints.txt \
    PATH=/opt/venv/bin:$PATH \
    XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    TOKENMILL_HOST=0.0.0.0
COPY constraints.txt /opt/
RUN python -m venv /opt/venv \
    && useradd --uid 10001 --no-create-home --home-dir /cache tokenmill \
    && install --directory --owner tokenmill --group tokenmill /cache
# Models and compiled kernels.
VOLUME /cache
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tokenmill", "serve"]

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch
RUN --mount=target=/source,rw pip install /source
USER 10001

# PyPI's torch brings the CUDA libraries and Triton, so only the driver comes from the host.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
RUN pip install torch
RUN --mount=target=/source,rw pip install /source
USER 10001

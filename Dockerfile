# docker build -t loramux:0.1.0-cpu .
# docker build -t loramux:0.1.0-cuda --build-arg DEVICE=cuda .
#
# torch's CUDA wheels carry their own libraries, so both images start from the same base.
ARG BASE=docker.io/library/python:3.11.13-slim-bookworm

FROM ${BASE} AS build
ARG DEVICE=cpu
# Empty leaves the choice to pip's own settings, for a mirror that has the CPU build.
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/loramux/bin:$PATH
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/loramux
WORKDIR /src

# Dependencies first, so that a change to the source does not install them again.
COPY constraints.txt pyproject.toml ./
RUN case "$DEVICE" in \
        cpu) pip install --no-deps -c constraints.txt ${CPU_TORCH_INDEX:+--index-url "$CPU_TORCH_INDEX"} torch ;; \
        cuda) ;; \
        *) echo "DEVICE must be cpu or cuda." >&2; exit 1 ;; \
    esac \
    && python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
e = p['optional-dependencies']; print(*p['dependencies'], *e['postgres'], *e['s3'], sep='\n')" > requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

COPY setup.py MANIFEST.in README.md ./
COPY service service
# pip goes on when the kernels fail to compile, which would leave a slower image and no sign of it.
RUN pip install --no-deps . \
    && if [ "$(uname -m)" = x86_64 ]; then \
        ls /opt/loramux/lib/python*/site-packages/loramux/engine/kernels/cpu/_avx2*.so; \
    fi

FROM ${BASE}
ARG DEVICE=cpu
# On CUDA, Triton compiles its launchers with gcc when a base starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 tini $([ "$DEVICE" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/*
# Unless ray_bootstrap_config.yaml is in its home, a Ray head asks cloud metadata addresses which cloud it is on.
RUN groupadd --gid 10001 loramux \
    && useradd --uid 10001 --gid 10001 --create-home loramux \
    && echo '{}' > /home/loramux/ray_bootstrap_config.yaml \
    && install -d -o loramux -g loramux /var/lib/loramux /var/cache/loramux /var/lib/loramux-metrics
COPY --from=build /opt/loramux /opt/loramux
# With usage reports off, a Ray head still reports that they are, unless it has no URL to send to.
ENV PATH=/opt/loramux/bin:$PATH \
    HOME=/home/loramux \
    PYTHONUNBUFFERED=1 \
    LORAMUX_HOST=0.0.0.0 \
    LORAMUX_DATA_DIR=/var/lib/loramux \
    HF_HOME=/var/cache/loramux \
    HF_HUB_DISABLE_TELEMETRY=1 \
    AWS_EC2_METADATA_DISABLED=true \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Some Kubernetes hosts mount the driver here, where the loader does not look by itself.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
# A Ray node started from this image refuses to run without a token. This names the mode, and is no secret.
# trivy:ignore:DS-0031
ENV RAY_AUTH_MODE=token
USER 10001:10001
WORKDIR /home/loramux
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m CMD ["python", "-m", "loramux.serving.probe"]
ENTRYPOINT ["tini", "--"]
CMD ["loramux", "serve"]

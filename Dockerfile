# CPU image:  docker build -t opserve:cpu .
# GPU image:  docker build -t opserve:gpu --target gpu .     (--build-arg CUDA=cuda13 for a CUDA 13 driver)
ARG PYTHON=3.11

FROM python:${PYTHON}-slim AS build-cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/opserve
WORKDIR /source
COPY pyproject.toml README.md ./
COPY client client
COPY core core
COPY files files
COPY kernels kernels
COPY service service
RUN /opt/opserve/bin/pip install .

# The extra brings CuPy, NVRTC and the CUDA headers as wheels, and the container runtime brings the driver.
FROM build-cpu AS build-gpu
ARG CUDA=cuda12
RUN /opt/opserve/bin/pip install ".[${CUDA}]"

FROM python:${PYTHON}-slim AS runtime
# 0.0.0.0 is only the container's own network: what is published decides who can call.
ENV PATH=/opt/opserve/bin:$PATH PYTHONUNBUFFERED=1 OPSERVE_HOST=0.0.0.0 OPSERVE_PORT=8000
# A folder below the one to mount, since a volume may be open to all users, and such a folder is not trusted.
ENV OPSERVE_CACHE_DIR=/var/cache/opserve/kernels
RUN install --directory --owner 10001 --group 10001 /var/cache/opserve
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 8000
COPY --chmod=644 deploy/healthcheck.py /usr/local/lib/healthcheck.py
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s --retries=3 \
    CMD ["python", "-I", "-S", "/usr/local/lib/healthcheck.py"]
ENTRYPOINT ["opserve"]
CMD ["serve"]

FROM runtime AS gpu
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-gpu /opt/opserve /opt/opserve

# Last, so that it is the default target.
FROM runtime AS cpu
COPY --from=build-cpu /opt/opserve /opt/opserve

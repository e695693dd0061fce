# One image for the scheduler, the workers and the jobs. From the repository's root:
#   docker build --platform linux/amd64 -f deploy/Dockerfile -t zsr-dask:0.3.0 .
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
WORKDIR /src
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY zsr_dask zsr_dask
RUN python -m venv /opt/zsr
RUN /opt/zsr/bin/pip install --no-cache-dir --only-binary :all: -c constraints.txt ".[cluster,maps]"

FROM ${BASE}
# Rasterio's wheel needs the system's libexpat, which the slim image lacks.
RUN dpkg -s libexpat1 >/dev/null 2>&1 || (apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*)
RUN useradd --uid 10001 --no-create-home --home-dir /tmp zsr
COPY --from=build /opt/zsr /opt/zsr
ENV PATH=/opt/zsr/bin:$PATH
ENV HOME=/tmp PYTHONUNBUFFERED=1
# What Dask's nanny would set. Here the container's runtime restarts a worker instead.
ENV MALLOC_TRIM_THRESHOLD_=65536 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# A number, because Kubernetes cannot tell that a name is not root.
USER 10001
WORKDIR /tmp
CMD ["zsr", "--help"]

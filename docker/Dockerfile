# From the repository's root: docker build -f docker/Dockerfile -t ergonet .
# BASE is any glibc image with micromamba on its PATH. See docs/clusters.md.
ARG BASE=mambaorg/micromamba:2-debian12-slim
FROM ${BASE}
USER root

# The minimum CPU architecture of the image. By default, conda and numba would both target
# the build host, and numba would discard its cache on every other model.
ARG CPU=x86-64-v3
# A certificate bundle for pip, if a mirror requires one.
ARG PIP_CERT
ENV PATH=/opt/ergonet/bin:$PATH PYTHONNOUSERSITE=1 NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES=""

COPY environment.yml /src/
RUN CONDA_OVERRIDE_ARCHSPEC=$(echo "$CPU" | sed 's/-/_/g') \
    micromamba create --yes --quiet --prefix /opt/ergonet --file /src/environment.yml \
 && micromamba clean --yes --quiet --all --force-pkgs-dirs

# "parquet,cuda" gives the variant for NVIDIA GPUs.
ARG EXTRAS=parquet
COPY . /src
RUN python -m pip install --quiet --no-cache-dir --root-user-action=ignore "/src[$EXTRAS]" \
 && export NUMBA_CACHE_DIR=/opt/ergonet/kernels \
 && python /src/docker/warm_up.py \
 && mpiexec --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,sm -n 2 \
    python /src/docker/warm_up.py \
 && rm -rf /src \
 && install -d -o 10001 -g 10001 /work

# numba must be able to write its cache, so Ergonet copies this one to a temporary directory.
ENV ERGONET_KERNELS=/opt/ergonet/kernels
USER 10001:10001
WORKDIR /work
ENTRYPOINT []
CMD ["ergonet", "--help"]

# The sidecar:  docker build -t profsync .
# TensorBoard:  docker build -t profsync-viewer --build-arg EXTRAS=viewer .
#
# BASE_IMAGE is any image that has a shell, and Python 3.10 or later with pip.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim

FROM ${BASE_IMAGE} AS build
ARG EXTRAS=cloud,k8s
COPY pyproject.toml README.md /source/
COPY src /source/src
COPY docs/causes/diagnoses.md /source/docs/causes/
COPY deploy/k8s/sidecar/patch.yaml /source/deploy/k8s/sidecar/
RUN python -m venv --without-pip /opt/profsync \
    && python -m pip --python /opt/profsync/bin/python install --no-cache-dir "/source[${EXTRAS}]"

FROM ${BASE_IMAGE}
COPY --from=build /opt/profsync /opt/profsync
# Docker gives a new volume the owner of the folder that it covers.
RUN mkdir /logs /scratch /tmp/tensorboard && chown 65532:65532 /logs /scratch /tmp/tensorboard
ENV PATH=/opt/profsync/bin:$PATH TMPDIR=/scratch
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 65532:65532
EXPOSE 8510
ENTRYPOINT ["profsync"]
CMD ["--help"]

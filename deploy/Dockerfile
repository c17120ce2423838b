# From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t lanner .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v models:/models -e LANNER_API_KEY lanner MODEL

# The one image runs with or without a GPU. debian:12-slim here leaves CUDA out, and builds sooner.
ARG BUILD_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl make
WORKDIR /src
COPY . .
RUN make install PREFIX=/opt/lanner

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /models lanner \
    && install -d -o lanner -g lanner /models
COPY --from=build /opt/lanner /opt/lanner

# NVIDIA's container runtime mounts the driver, which is all of CUDA that lanner needs.
ENV PATH=/opt/lanner/bin:$PATH HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["lanner", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]

# The image for `tome launch kubernetes`: docker build --build-arg EXTRAS=cuda,gcs --tag IMAGE .
FROM python:3.14-slim

# `tpu`, or `cuda,gcs`; append `wandb` or `mlflow` for a tracker. JAX's wheels contain libtpu or the CUDA libraries.
ARG EXTRAS=tpu

RUN --mount=type=bind,target=/source,readwrite \
    --mount=type=cache,target=/root/.cache/pip \
    python -m pip install --constraint /source/requirements.lock "/source[${EXTRAS}]"

ENV PYTHONUNBUFFERED=1
WORKDIR /job
CMD ["tome", "--help"]

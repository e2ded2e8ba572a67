# An example that has not been built. Build it from the checkout's root.
FROM python:3.12-slim

# torch.compile and Triton need a compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# For AMD cards or an older driver, pass the options that pytorch.org gives: --build-arg TORCH_OPTIONS="--index-url ..."
ARG TORCH_OPTIONS=
WORKDIR /olmo_train
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt $TORCH_OPTIONS torch

COPY pyproject.toml README.md LICENSE ./
COPY olmo_train olmo_train
COPY configs configs
COPY data/mixes data/mixes
COPY scripts scripts
RUN pip install --no-cache-dir --constraint constraints.txt .

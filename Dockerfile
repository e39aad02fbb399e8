# docker build -t treadle .
# docker run -p 8000:8000 -v treadle:/data -e TREADLE_API_KEY --stop-timeout 40 treadle HuggingFaceTB/SmolLM3-3B
#
# pip's own torch brings the CUDA libraries. For a small image that runs on CPUs alone, give --build-arg TORCH_INDEX=
# the address of PyTorch's CPU wheels. --build-arg EXTRAS= names the package's extras to install.

FROM python:3.12 AS build
ARG TORCH_INDEX=""
RUN python -m venv /opt/treadle
ENV PATH=/opt/treadle/bin:$PATH PIP_NO_CACHE_DIR=1
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch>=2.11,<2.15"
COPY . /source
ARG EXTRAS=""
RUN pip install "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.12-slim
# Triton compiles its launchers when it first runs, and KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --home-dir /data --uid 1000 treadle
COPY --from=build /opt/treadle /opt/treadle
ENV PATH=/opt/treadle/bin:$PATH TREADLE_PORT=8000 TREADLE_LOG_LEVEL=info
# A published port reaches only a server that listens on every interface, so it does not start without a key.
ENV TREADLE_HOST=0.0.0.0 TREADLE_REQUIRE_API_KEY=1
USER treadle
WORKDIR /data
# Checkpoints, packed weights, files and batches.
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import os, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.environ['TREADLE_PORT']), timeout=10); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["treadle", "serve"]

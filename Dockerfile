# The full image has a compiler, since faust-streaming has no wheel for Linux on ARM.
FROM python:3.12.12-bookworm AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY worker worker
# `--build-arg EXTRAS=avro,files` adds what `replay`, `send` and `report` need.
ARG EXTRAS=avro
RUN python -m venv /opt/orts && /opt/orts/bin/pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

FROM python:3.12.12-slim-bookworm
COPY --from=build /opt/orts /opt/orts
ENV PATH=/opt/orts/bin:$PATH ORTS_HTTP=0.0.0.0:9464 PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 9464
ENTRYPOINT ["orts-worker"]
CMD ["run"]

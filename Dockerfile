FROM python:3.12.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY proxy proxy
COPY policies policies
COPY loadtest loadtest
# The lock lists development tools too. As constraints, it pins versions without installing them.
RUN python -m venv --without-pip /opt/kvgate \
 && python -m pip --python /opt/kvgate/bin/python install --no-cache-dir --constraint requirements.lock ".[otel]"

FROM python:3.12.11-slim-bookworm
COPY --from=build /opt/kvgate /opt/kvgate
# HOME is where tokenizers are cached. The admin port stays on loopback until it is opened too.
ENV PATH=/opt/kvgate/bin:$PATH HOME=/tmp KVGATE_HOST=0.0.0.0
USER 65532:65532
EXPOSE 8080 8081
# It follows KVGATE_PORT. With TLS, or a port set any other way, replace it.
HEALTHCHECK --interval=10s --timeout=5s CMD ["python", "-c", "import http.client, os; gate = http.client.HTTPConnection('127.0.0.1', os.getenv('KVGATE_PORT') or 8080); gate.request('GET', '/health'); assert gate.getresponse().status == 200"]
ENTRYPOINT ["kvgate"]
CMD ["serve"]

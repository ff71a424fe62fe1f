# From the repository's root: docker build -f example/deploy/Dockerfile -t hal-engine .
FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /tmp/hal/
COPY src /tmp/hal/src
RUN pip install --no-cache-dir --constraint /tmp/hal/constraints.txt "/tmp/hal[postgres,redis]"

RUN useradd --uid 10001 hal
USER 10001
WORKDIR /app
COPY example/deploy/hal.yaml .

EXPOSE 8086
HEALTHCHECK --interval=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8086/hal/ready', timeout=4)"]
# No shell in between, so that SIGTERM reaches the server and it drains.
CMD ["hal", "serve", "hal.yaml", "--host", "0.0.0.0"]

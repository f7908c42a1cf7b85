# Build from the top of the repository: docker build -f deploy/Dockerfile -t filemanager-mcp .
FROM python:3.13-slim

RUN pip install --no-cache-dir "PyYAML>=6,<7"
COPY filemanager_mcp.py /filemanager_mcp.py
RUN chmod 0444 /filemanager_mcp.py

# The container's own loopback cannot be reached through a published port.
ENV FM_HOST=0.0.0.0 PORT=3000
USER 65532:65532
EXPOSE 3000

# Plain HTTP: with FM_TLS_CERT set, give the container a check of its own.
HEALTHCHECK --interval=30s --timeout=5s --start-period=5s \
  CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['PORT'])); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]

ENTRYPOINT ["python", "/filemanager_mcp.py"]
CMD ["--config", "/config/projects.yaml"]

# The gate as the sidecar of one engine. It has no slo, as a tight one costs agents most of the gain.
version: 1

backends:
  - url: http://127.0.0.1:8000

server:
  admin_host: 0.0.0.0 # for Prometheus
  engine_metrics: true # for routers that scrape the serving port
  shutdown_timeout_s: 120 # the longest answer worth finishing; terminationGracePeriodSeconds is above it

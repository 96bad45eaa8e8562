version: 1

backends:
  - url: dns+http://engines-chat:8000
  - url: dns+http://engines-code:8000

server:
  admin_host: 0.0.0.0 # for Prometheus
  shutdown_timeout_s: 120 # the longest answer worth finishing; terminationGracePeriodSeconds is above it

# The gate as the sidecar of one engine.
version: 1

backends:
  - url: http://127.0.0.1:8000

server:
  admin_host: 0.0.0.0 # for Prometheus
  shutdown_timeout_s: 120 # the longest answer worth finishing; terminationGracePeriodSeconds is above it

# A full gate refuses only when it has service levels, and only a refusal moves to another pod.
slo:
  ttft_s: 5
  ttft_per_prompt_token_s: 0.0015
  tpot_s: 0.25
  stall_s: 3

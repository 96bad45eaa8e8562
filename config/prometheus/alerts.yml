# Alerts for gates scraped as the job `kvgate`. Check changes with: promtool test rules alerts_test.yml
#
# Both gates of a pair report on each engine, so an engine's series are merged by `backend_host` and `backend`.
groups:
  - name: kvgate
    rules:
      - alert: KvgateDown
        expr: up{job="kvgate"} == 0 or absent(up{job="kvgate"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A gate cannot be scraped. Check its process and its admin port.

      - alert: KvgateBackendDown
        expr: min by (namespace, job, backend_host, backend) (kvgate_backend_up) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.backend }} cannot serve. The status page says why."

      - alert: KvgateRequestsFailing
        expr: |
          sum by (namespace, job) (rate(kvgate_requests_total{outcome="failed"}[5m]))
            / sum by (namespace, job) (rate(kvgate_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail in the engine. Read its log."

      - alert: KvgateServiceLevelsMissed
        expr: |
          sum by (namespace, job) (rate(kvgate_slo_requests_total{priority!="batch", result="missed"}[5m]))
            / sum by (namespace, job) (rate(kvgate_slo_requests_total{priority!="batch"}[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are late, refused or failed."

      - alert: KvgateNeedsCapacity
        # What all the gates need, less the engines that are up. With none up, the need is absent.
        expr: |
          avg_over_time(sum by (namespace, job, model) (kvgate_model_engines_needed)[5m:])
            - sum by (namespace, job, model) (
              max by (namespace, job, model, backend_host, backend) (kvgate_model_backend_up) == 1
            ) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.model }} is short of {{ $value | printf "%.1f" }} engines. Add them, or a host tier for agents.'

      - alert: KvgateEnginePreempting
        expr: |
          60 * max by (namespace, job, backend_host, backend, engine) (rate(kvgate_engine_preemptions_total[5m])) > 3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} keeps preempting. Look for other clients, or try policy: strict."

      - alert: KvgateBypassed
        # A standby cannot explain the active gate's requests. Only what no gate can explain went around.
        expr: |
          min by (namespace, job, backend_host, backend, engine) (
            avg_over_time(kvgate_unexplained_tokens[5m]) / (kvgate_pool_tokens > 0)
          ) > 0.2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Another client or a second gate is using {{ $labels.backend }}."

      - alert: KvgateScrapesStale
        expr: kvgate_scrape_age_seconds > 60 and kvgate_backend_up == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The metrics of {{ $labels.backend }} cannot be read, so the ledger goes uncorrected."

      - alert: KvgateGpuMemoryLow
        expr: min by (namespace, job, backend_host, gpu) (kvgate_gpu_free_bytes) < 256 * 2^20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.gpu }} has under 256 MiB free. Run kvgate check."

      - alert: KvgateReloadFailed
        expr: kvgate_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A gate could not reload its config, and runs on the old one. Run kvgate check --config.

      - alert: KvgateLimitStoreDown
        expr: kvgate_limit_store_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A gate cannot reach the limit store, so it allows each tenant its whole limit.

      - alert: KvgateLogDropping
        expr: rate(kvgate_log_dropped_lines_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The request log keeps only totals. Its destination is blocked or full.

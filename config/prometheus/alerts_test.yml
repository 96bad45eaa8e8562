# Each alert, with a case that must fire beside a near miss that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a gate stops answering
    interval: 1m
    input_series:
      - { series: 'up{job="kvgate", instance="dead"}', values: "1 0+0x9" }
      - { series: 'up{job="kvgate", instance="restarted"}', values: "1 1 1 1 0 0 1" }
    alert_rule_test:
      - eval_time: 5m
        alertname: KvgateDown
        exp_alerts:
          - exp_labels: { severity: critical, job: kvgate, instance: dead }
            exp_annotations:
              summary: A gate cannot be scraped. Check its process and its admin port.

  - name: the last gate leaves service discovery
    interval: 1m
    input_series:
      - { series: 'up{job="other"}', values: "1+0x9" }
    alert_rule_test:
      - eval_time: 5m
        alertname: KvgateDown
        exp_alerts:
          - exp_labels: { severity: critical, job: kvgate }
            exp_annotations:
              summary: A gate cannot be scraped. Check its process and its admin port.

  - name: one backend is down, and another only lost its metrics
    interval: 1m
    input_series:
      - { series: 'kvgate_backend_up{backend="dead"}', values: "0+0x10" }
      - { series: 'kvgate_backend_up{backend="dead", instance="standby"}', values: "0+0x10" }
      - { series: 'kvgate_backend_up{backend="blind"}', values: "1+0x10" }
      - { series: 'kvgate_backend_up{backend="well"}', values: "1+0x10" }
      - { series: 'kvgate_scrape_age_seconds{backend="dead"}', values: "0+60x10" }
      - { series: 'kvgate_scrape_age_seconds{backend="blind"}', values: "0+60x10" }
      - { series: 'kvgate_scrape_age_seconds{backend="well"}', values: "1+0x10" }
    alert_rule_test:
      - eval_time: 10m
        alertname: KvgateBackendDown
        exp_alerts:
          - exp_labels: { severity: critical, backend: dead }
            exp_annotations:
              summary: dead cannot serve. The status page says why.
      - eval_time: 10m
        alertname: KvgateScrapesStale
        exp_alerts:
          - exp_labels: { severity: warning, backend: blind }
            exp_annotations:
              summary: The metrics of blind cannot be read, so the ledger goes uncorrected.

  - name: failures count, refusals do not
    interval: 1m
    input_series:
      - { series: 'kvgate_requests_total{job="broken", outcome="completed"}', values: "0+90x15" }
      - { series: 'kvgate_requests_total{job="broken", outcome="failed"}', values: "0+10x15" }
      - { series: 'kvgate_requests_total{job="full", outcome="refused"}', values: "0+1000x15" }
      - { series: 'kvgate_requests_total{job="full", outcome="failed"}', values: "0+1x15" }
    alert_rule_test:
      - eval_time: 15m
        alertname: KvgateRequestsFailing
        exp_alerts:
          - exp_labels: { severity: critical, job: broken }
            exp_annotations:
              summary: 10% of requests fail in the engine. Read its log.

  - name: batch work may be late
    interval: 1m
    input_series:
      - { series: 'kvgate_slo_requests_total{job="a", priority="standard", result="met"}', values: "0+80x20" }
      - { series: 'kvgate_slo_requests_total{job="a", priority="standard", result="missed"}', values: "0+20x20" }
      - { series: 'kvgate_slo_requests_total{job="b", priority="standard", result="met"}', values: "0+99x20" }
      - { series: 'kvgate_slo_requests_total{job="b", priority="standard", result="missed"}', values: "0+1x20" }
      - { series: 'kvgate_slo_requests_total{job="b", priority="batch", result="missed"}', values: "0+500x20" }
    alert_rule_test:
      - eval_time: 20m
        alertname: KvgateServiceLevelsMissed
        exp_alerts:
          - exp_labels: { severity: warning, job: a }
            exp_annotations:
              summary: 20% of requests are late, refused or failed.

  - name: a lasting need calls for engines, behind a pair or with sidecars, and a burst or an outage does not
    interval: 1m
    input_series:
      - { series: 'kvgate_model_engines_needed{model="pair", instance="active"}', values: "2.5+0x20" }
      - { series: 'kvgate_model_engines_needed{model="pair", instance="standby"}', values: "0+0x20" }
      - { series: 'kvgate_model_backend_up{model="pair", instance="active", backend="a"}', values: "1+0x20" }
      - { series: 'kvgate_model_backend_up{model="pair", instance="active", backend="b"}', values: "1+0x20" }
      - { series: 'kvgate_model_backend_up{model="pair", instance="standby", backend="a"}', values: "1+0x20" }
      - { series: 'kvgate_model_backend_up{model="pair", instance="standby", backend="b"}', values: "1+0x20" }
      - { series: 'kvgate_model_engines_needed{model="sidecars", instance="1"}', values: "1.2+0x20" }
      - { series: 'kvgate_model_engines_needed{model="sidecars", instance="2"}', values: "1.8+0x20" }
      - { series: 'kvgate_model_backend_up{model="sidecars", instance="1", backend_host="1"}', values: "1+0x20" }
      - { series: 'kvgate_model_backend_up{model="sidecars", instance="2", backend_host="2"}', values: "1+0x20" }
      - { series: 'kvgate_model_backend_up{model="sidecars", instance="3", backend_host="3"}', values: "0+0x20" }
      - { series: 'kvgate_model_engines_needed{model="uneven", instance="1"}', values: "1.2+0x20" }
      - { series: 'kvgate_model_engines_needed{model="uneven", instance="2"}', values: "0.5+0x20" }
      - { series: 'kvgate_model_backend_up{model="uneven", instance="1", backend_host="1"}', values: "1+0x20" }
      - { series: 'kvgate_model_backend_up{model="uneven", instance="2", backend_host="2"}', values: "1+0x20" }
      - { series: 'kvgate_model_engines_needed{model="burst"}', values: "0.5+0x15 4+0x4" }
      - { series: 'kvgate_model_backend_up{model="burst"}', values: "1+0x20" }
      - { series: 'kvgate_model_engines_needed{model="outage"}', values: "0.5 0.5 stale" }
      - { series: 'kvgate_model_backend_up{model="outage"}', values: "1 1 0+0x18" }
    alert_rule_test:
      - eval_time: 20m
        alertname: KvgateNeedsCapacity
        exp_alerts:
          - exp_labels: { severity: warning, model: pair }
            exp_annotations:
              summary: pair is short of 0.5 engines. Add them, or a host tier for agents.
          - exp_labels: { severity: warning, model: sidecars }
            exp_annotations:
              summary: sidecars is short of 1.0 engines. Add them, or a host tier for agents.

  - name: a failed reload is left, and another is put right
    interval: 1m
    input_series:
      - { series: 'kvgate_config_last_reload_successful{instance="left"}', values: "1 0+0x9" }
      - { series: 'kvgate_config_last_reload_successful{instance="put right"}', values: "1 0 0 0 1+0x6" }
    alert_rule_test:
      - eval_time: 8m
        alertname: KvgateReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, instance: left }
            exp_annotations:
              summary: A gate could not reload its config, and runs on the old one. Run kvgate check --config.

  - name: one gate has lost the limit store, and another has it back
    interval: 1m
    input_series:
      - { series: 'kvgate_limit_store_up{instance="lost"}', values: "1 0+0x9" }
      - { series: 'kvgate_limit_store_up{instance="back"}', values: "1 0 0 0 1+0x6" }
    alert_rule_test:
      - eval_time: 8m
        alertname: KvgateLimitStoreDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: lost }
            exp_annotations:
              summary: A gate cannot reach the limit store, so it allows each tenant its whole limit.

  - name: traffic goes around the gate
    interval: 1m
    input_series:
      - { series: 'kvgate_pool_tokens{backend="shared"}', values: "50000+0x20" }
      - { series: 'kvgate_pool_tokens{backend="own"}', values: "50000+0x20" }
      - { series: 'kvgate_unexplained_tokens{backend="shared"}', values: "20000+0x20" }
      - { series: 'kvgate_unexplained_tokens{backend="own"}', values: "500+0x20" }
      - { series: 'kvgate_pool_tokens{backend="own", instance="standby"}', values: "50000+0x20" }
      - { series: 'kvgate_unexplained_tokens{backend="own", instance="standby"}', values: "45000+0x20" }
      - { series: 'kvgate_engine_preemptions_total{backend="shared"}', values: "0+10x20" }
      - { series: 'kvgate_engine_preemptions_total{backend="shared", instance="standby"}', values: "0+10x20" }
      - { series: 'kvgate_engine_preemptions_total{backend="own"}', values: "0+1x20" }
    alert_rule_test:
      - eval_time: 20m
        alertname: KvgateBypassed
        exp_alerts:
          - exp_labels: { severity: warning, backend: shared }
            exp_annotations:
              summary: Another client or a second gate is using shared.
      - eval_time: 20m
        alertname: KvgateEnginePreempting
        exp_alerts:
          - exp_labels: { severity: warning, backend: shared }
            exp_annotations:
              summary: "shared keeps preempting. Look for other clients, or try policy: strict."

  - name: one sidecar is bypassed, though all call their engines the same
    interval: 1m
    input_series:
      - { series: 'kvgate_pool_tokens{backend="local", backend_host="pod-1"}', values: "50000+0x20" }
      - { series: 'kvgate_pool_tokens{backend="local", backend_host="pod-2"}', values: "50000+0x20" }
      - { series: 'kvgate_unexplained_tokens{backend="local", backend_host="pod-1"}', values: "20000+0x20" }
      - { series: 'kvgate_unexplained_tokens{backend="local", backend_host="pod-2"}', values: "0+0x20" }
    alert_rule_test:
      - eval_time: 20m
        alertname: KvgateBypassed
        exp_alerts:
          - exp_labels: { severity: warning, backend: local, backend_host: pod-1 }
            exp_annotations:
              summary: Another client or a second gate is using local.

  - name: one GPU is nearly full
    interval: 1m
    input_series:
      - { series: 'kvgate_gpu_free_bytes{gpu="GPU-0"}', values: "100000000+0x15" }
      - { series: 'kvgate_gpu_free_bytes{gpu="GPU-1"}', values: "300000000+0x15" }
    alert_rule_test:
      - eval_time: 15m
        alertname: KvgateGpuMemoryLow
        exp_alerts:
          - exp_labels: { severity: warning, gpu: GPU-0 }
            exp_annotations:
              summary: GPU-0 has under 256 MiB free. Run kvgate check.

  - name: the log drops lines now, or once did
    interval: 1m
    input_series:
      - { series: 'kvgate_log_dropped_lines_total{instance="now"}', values: "0+5x15" }
      - { series: 'kvgate_log_dropped_lines_total{instance="once"}', values: "0 40+0x14" }
    alert_rule_test:
      - eval_time: 15m
        alertname: KvgateLogDropping
        exp_alerts:
          - exp_labels: { severity: warning, instance: now }
            exp_annotations:
              summary: The request log keeps only totals. Its destination is blocked or full.

# For docker-compose.yml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvgate
    # By name, so that the gate of the `gpu` profile is a target only while it runs.
    dns_sd_configs:
      - { names: [gate, gpu-gate], type: A, port: 8081, refresh_interval: 10s }
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: instance }

# docker compose up                   a gate on the simulated engine, with Prometheus and Grafana
# docker compose --profile load up    the same, with bursts of long prompts to look at
# docker compose --profile gpu up     adds vLLM on a GPU behind a second gate (MODEL names the model)
#
# API http://localhost:8080/v1, status page :8081, Prometheus :9090, Grafana :3000.
# The GPU's gate is on :8090, and its status page on :8091. GATE_CPUS gives each gate more workers.

name: kvgate

x-kvgate: &kvgate
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gate: &gate
  <<: *kvgate
  restart: unless-stopped
  stop_grace_period: 610s # over server.shutdown_timeout_s
  volumes: ["./config/examples/service-levels.yaml:/etc/kvgate/kvgate.yaml:ro"]
  environment: &gate-environment
    KVGATE_CONFIG: /etc/kvgate/kvgate.yaml
    KVGATE_ADMIN_HOST: 0.0.0.0
    KVGATE_SERVER_WORKERS: &gate-cpus ${GATE_CPUS:-1}
    HF_TOKEN: # for the tokenizer of a gated model
  deploy:
    resources:
      reservations: { cpus: *gate-cpus }
  logging: # one line for each request
    driver: local

services:
  engine:
    <<: *kvgate
    entrypoint: [python, -m, kvgate_loadtest.engine]
    command: [--host, 0.0.0.0, --port, "8080"] # the port of the image's health check

  gate:
    <<: *gate
    command: [serve, --backend, "http://engine:8080"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    depends_on: [engine] # so that the gate stops first

  load:
    <<: *kvgate
    profiles: [load]
    command: [loadtest, burst, --url, "http://gate:8080", --backend, "http://engine:8080"]
    restart: unless-stopped # again and again
    healthcheck: { disable: true }
    depends_on:
      engine: { condition: service_healthy }
      gate: { condition: service_healthy }

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./config/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true" # so there is no default password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvgate.json
    volumes:
      - ./config/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./config/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:v0.35.0
    command: ["${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}", --port, "8000"] # reachable only through its gate
    restart: unless-stopped
    shm_size: 4gb
    environment:
      HF_TOKEN:
    volumes: ["models:/root/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

  gpu-gate:
    <<: *gate
    profiles: [gpu]
    command: [serve, --backend, "http://vllm:8000"]
    ports: ["127.0.0.1:8090:8080", "127.0.0.1:8091:8081"]
    depends_on: [vllm]
    environment:
      <<: *gate-environment
      KVGATE_ENGINE_GPUS: all
    deploy:
      resources:
        reservations:
          cpus: *gate-cpus
          # The engine's GPU, only to read its free memory.
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [utility] }]

volumes:
  prometheus:
  models:

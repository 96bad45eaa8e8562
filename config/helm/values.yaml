# central:  an active and a standby gate in front of all the engines
# sidecars: a gate in each engine's pod, for one model
layout: central

# What stands in front of the gates. Sidecars can also have vllm-router, or none if you run your own.
router: envoy

# A Deployment of vLLM for each entry. An entry can override any key of `engine`.
models:
  - name: chat # in the names of its objects
    model: Qwen/Qwen2.5-7B-Instruct
    # servedName: what clients call it, if not `model`

engine:
  image: vllm/vllm-openai:v0.35.0
  replicas: 2 # with KEDA, the fewest
  maxReplicas: 8 # with KEDA, the most
  surge: 1 # extra pods in a rollout; 0 if you have no spare GPUs
  gpus: 1 # also the tensor-parallel size, unless `args` gives another
  cpus: 4
  memoryGiB: 24 # apart from the host tier
  hostTierGiB: 0 # for agents, about three times the KV pool: `kvgate plan --agents` gives the size
  args: [] # more flags for `vllm serve`
  env: []
  envFrom: []
  homeClaim: "" # a PersistentVolumeClaim for /home/vllm, which saves each new pod the download
  podSpec: {} # more fields for the pod, such as nodeSelector, tolerations or imagePullSecrets

gate:
  image: "" # build the Dockerfile, push the image, and name it here
  cpus: 2 # also the number of workers
  memoryGiB: 2 # apart from 150 MiB for each worker; the limit is twice the sum
  config: {} # the gate's config file, as in docs/configuration.md
  env: [] # such as OTEL_EXPORTER_OTLP_ENDPOINT
  envFrom: [] # such as a Secret with the tenants' keys and HF_TOKEN
  filesSecret: "" # a Secret to mount at /etc/kvgate-files, for `key_file` and `ca_file`
  podSpec: {} # for every pod that has no engine

# The longest that a stopping pod waits for its answers. Every grace period follows from it.
shutdownTimeoutSeconds: 600

# Runs a Valkey, which shares the tenants' limits among the gates and keeps them through a restart.
# For a store of your own, leave this off, and put KVGATE_LIMITS_STORE in a Secret of gate.envFrom.
limitStore:
  enabled: false

httpRoute:
  enabled: false
  parentRefs: [] # such as [{name: my-gateway}]
  hostnames: []

monitoring:
  serviceMonitor: false
  alerts: false # a PrometheusRule
  labels: {} # by which your Prometheus selects those two
  dashboard: false # a ConfigMap that Grafana's sidecar loads

keda:
  enabled: false
  prometheusUrl: "" # of a Prometheus that scrapes the gates

images:
  envoy: envoyproxy/envoy:distroless-v1.40.2
  vllmRouter: vllm/vllm-router:v0.1.17
  valkey: valkey/valkey:9.1.0-alpine

# One gate in front of several engines, shared by teams that each have keys.
version: 1

server:
  host: 0.0.0.0 # the admin port stays on loopback
  # tls_cert_file: /etc/kvgate/chain.pem
  # tls_key_file: /etc/kvgate/key.pem

# Engines that serve the same model share its traffic. If they want a key, put it in the variable
# KVGATE_BACKEND_API_KEY.
backends:
  - url: http://gpu-1.internal:8000
  - url: http://gpu-2.internal:8000
    engine:
      max_num_seqs: 64 # where one backend differs
  # - url: dns+http://gpus.internal:8000 # every address of the name, as they come and go

engine:
  max_num_batched_tokens: 8192 # vLLM does not reveal this flag

slo:
  ttft_s: 2
  ttft_per_prompt_token_s: 0.0005
  tpot_s: 0.1
  stall_s: 2

# Once any tenant has keys, every client needs one, and headers cannot claim more than it gives.
tenants:
  chat:
    key_env: CHAT_KEYS
    weight: 3 # three times the tokens of `research`, when both want more than there is
  research:
    key_env: RESEARCH_KEYS
    max_priority: batch # waits long, and takes what is spare
    pool_share: 0.5 # never holds more than half of a pool

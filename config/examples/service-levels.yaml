# The one thing worth configuring. With service levels, the gate refuses (429) a request that cannot
# meet them as soon as it knows, and keeps the engine for those that can. Without, it only queues.
#
#   kvgate serve --backend http://127.0.0.1:8000 --config service-levels.yaml
version: 1

slo:
  ttft_s: 5 # the first token within 5 s,
  ttft_per_prompt_token_s: 0.0015 # and 1.5 s more for every thousand prompt tokens;
  tpot_s: 0.25 # then four tokens a second or better, on average,
  stall_s: 3 # and never 3 s of silence

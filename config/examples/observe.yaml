# A trial on live traffic. Every request goes through at once, and what an enforcing gate would have
# done shows as `would` in the request log and in kvgate_waived_total. To enforce, change the policy
# to `forecast` and send SIGHUP.
version: 1

backends:
  - url: http://127.0.0.1:8000

policy: observe

slo:
  ttft_s: 5
  ttft_per_prompt_token_s: 0.0015

log:
  file: requests.jsonl # `kvgate simulate requests.jsonl` replays it, with no prompt text

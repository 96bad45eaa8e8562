# A bulk job that sends everything at once. With no `slo`, nothing is refused for being late, so
# only the queue's limits matter: make them larger than the job.
version: 1

backends:
  - url: http://127.0.0.1:8000

queue:
  max_wait_s: 86400 # raise the client's own timeout to match
  max_requests: 50000 # each holds a socket, so mind `ulimit -n`
  max_bytes: 4294967296 # 4 GiB of bodies, in the gate's memory

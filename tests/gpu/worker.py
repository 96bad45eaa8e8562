"""The GPU half of a stand-in engine. It needs only PyTorch, so it may run under another Python.

    worker.py VERSION VOCAB FREE_BYTES

It reserves all of the card but FREE_BYTES, as an engine does for its weights and KV pool, and prints what
CUDA says is free. For each number of tokens on standard input it then computes prompt logprobs with the
tensors that this version of vLLM uses, and prints their peak bytes, or `inf` if it ran out of memory.
"""

import sys

import torch

HIDDEN = 64
CHUNK_ROWS = 1024


@torch.compile(dynamic=True)  # as in vLLM; eagerly, the comparison is copied out at 9 bytes a logit
def ranks_of(scores, chosen):
    return (scores >= chosen).sum(-1)


def score(hidden, head, version):
    if version == "0.35.0":
        for rows in hidden.split(CHUNK_ROWS):
            (rows @ head).max(-1)  # its kernel reads the logits in place
    else:
        logits = hidden @ head
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        logprobs.topk(1)
        ranks_of(logprobs, logprobs[:, :1].clone())


def main(version, vocab, free_bytes):
    head = torch.randn(HIDDEN, int(vocab), dtype=torch.bfloat16, device="cuda")
    score(head.new_ones(16, HIDDEN), head, version)  # loads the kernels, which take memory too
    torch.cuda.empty_cache()
    pool = torch.empty(torch.cuda.mem_get_info()[0] - int(free_bytes), dtype=torch.uint8, device="cuda")
    print(torch.cuda.mem_get_info()[0], flush=True)
    for line in sys.stdin:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        try:
            score(head.new_ones(int(line), HIDDEN), head, version)
            torch.cuda.synchronize()
            print(torch.cuda.max_memory_allocated() - before, flush=True)
        except torch.OutOfMemoryError:
            print("inf", flush=True)
    del pool


if __name__ == "__main__":
    main(*sys.argv[1:])

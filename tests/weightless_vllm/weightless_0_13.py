"""The same clock, behind the executor interface of vLLM 0.13."""

import torch
import weightless
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput


class ClockExecutor(weightless.ClockExecutor):
    def get_kv_cache_specs(self):
        spec = FullAttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=8, dtype=torch.float16
        )
        self.page_bytes = spec.page_size_bytes
        return [{"layers.0.attn": spec}]

    def empty_output(self, requests):
        return ModelRunnerOutput(
            req_ids=requests,
            req_id_to_index={request: index for index, request in enumerate(requests)},
            sampled_token_ids=[],
            logprobs=None,
            prompt_logprobs_dict={},
            pooler_output=[],
        )

"""A simulated vLLM: a clockless scheduler, and an HTTP server that steps it in real time."""

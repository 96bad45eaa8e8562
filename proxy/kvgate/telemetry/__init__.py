"""What an operator sees: metrics, the request log, `/status` and the status page."""

"""The gate's main port. A request's whole life is in `handler`; `gate` starts and stops it all."""

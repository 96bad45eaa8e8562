"""Holds requests to their tenants' limits. It takes and returns plain values, and knows nothing of HTTP."""

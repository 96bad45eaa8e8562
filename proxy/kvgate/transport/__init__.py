"""Moves bytes between clients and engines: an HTTP/1.1 client, and the relay built on it."""

"""Playing calls over HTTP, in real time."""

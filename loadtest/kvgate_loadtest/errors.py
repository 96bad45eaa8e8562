class LoadError(Exception):
    """A workload or a target cannot be used. The message says why, and what to do."""

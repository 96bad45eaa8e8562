"""A file with no name, which ends with the last process that has it open."""

import os
import tempfile


def open_memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("kvgate")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

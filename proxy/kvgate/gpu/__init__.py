"""Free memory on the GPUs that an engine runs on."""

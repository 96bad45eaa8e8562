"""What to send and when: built-in workloads, YAML files and traces, fitted to a target."""

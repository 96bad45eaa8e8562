"""The gate: CLI, config, HTTP, backends and metrics. Its supported surface is the `kvgate` command."""

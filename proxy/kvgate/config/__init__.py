"""Reads the gate's settings: flags over `KVGATE_*` variables over a YAML file."""

"""What the gate knows about each engine: what it is, how loaded, and whether it is well."""

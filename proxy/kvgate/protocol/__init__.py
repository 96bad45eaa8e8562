"""The APIs that the gate speaks: routes, errors, usage, and splitting a request in parts."""

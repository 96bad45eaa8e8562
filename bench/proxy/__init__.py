"""What the gate costs, beside other proxies in the same run. See docs/performance.md."""

"""The gate beside what people run instead of one."""

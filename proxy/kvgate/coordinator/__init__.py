"""What a gate has only one of: the scheduler, the backends' monitors, the limits and the telemetry."""

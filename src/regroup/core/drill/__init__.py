"""Which faults a drill tries, and what their runs show."""

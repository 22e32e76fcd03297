"""From the ranks' evidence to the cause of a failure."""

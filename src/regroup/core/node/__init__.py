"""One machine's ranks, and the deadlines by which they are started and ended."""

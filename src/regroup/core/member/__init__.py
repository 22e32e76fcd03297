"""A launcher as a member of the job: its lease, the log that it follows, and leading."""

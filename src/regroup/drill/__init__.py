"""`regroup drill`: running a job with rehearsed faults, and saying how it fared."""

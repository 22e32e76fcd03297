"""`regroup drill`: running a job with injected faults, and saying how it fared."""

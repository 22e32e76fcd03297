"""The job as a whole: who runs which ranks, and what follows a failure."""

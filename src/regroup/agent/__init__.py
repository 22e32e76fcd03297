"""The loop of `regroup run`: it gathers facts, asks core, and carries out what it says."""

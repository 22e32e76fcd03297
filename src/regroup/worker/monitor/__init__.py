"""The thread in each rank that watches it and answers the agent."""

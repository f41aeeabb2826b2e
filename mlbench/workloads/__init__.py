"""The built-in workloads, written to the same contract as a user's."""

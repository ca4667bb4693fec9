"""The federation's members, jobs and certificates."""

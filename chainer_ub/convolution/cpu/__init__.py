"""The CPU engine: Python lays out each job, and C runs its inner loops."""

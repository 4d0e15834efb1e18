"""One-off jobs: pools, the job lifecycle, and groups."""

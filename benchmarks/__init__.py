"""tasc beside its peers. `python -m benchmarks` runs the table."""

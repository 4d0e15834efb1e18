"""A runtime's figures for Prometheus. They need the `prometheus` extra."""

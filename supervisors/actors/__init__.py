"""Actors that share a pool of threads, and what they run on."""

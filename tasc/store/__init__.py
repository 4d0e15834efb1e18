"""The two databases that can be a store: their tables, and connections to them."""

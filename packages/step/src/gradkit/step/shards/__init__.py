"""A shard of a parameter, its master, its described state, and which elements it holds."""

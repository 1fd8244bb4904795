"""The parameters that the buffers serve, and their places in buckets."""

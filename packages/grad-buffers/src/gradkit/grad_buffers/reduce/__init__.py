"""Filling buckets, and reducing them in rounds on which the ranks agree."""

"""The two ends of a wire: packing values, and summing the rows that arrive."""

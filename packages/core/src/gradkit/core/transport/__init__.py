"""Reductions and gathers that run in the background, with narrow wires and fp32 sums."""

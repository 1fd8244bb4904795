"""Optimizer state: its one description, and the state dicts and the loader that follow it."""

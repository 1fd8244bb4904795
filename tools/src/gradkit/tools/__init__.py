"""The gradkit command."""

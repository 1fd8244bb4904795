"""The narrow formats of optimizer state, as pieces that an update composes."""

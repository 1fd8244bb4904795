"""Muon's pass before the orthogonalisation. It writes a direction and no weight, so is no traced rule."""

"""Muon: each matrix goes to one owner, who orthogonalises it, and its pieces come back."""

"""The two passes of Muon, before and after the orthogonalisation. Only gradkit's step calls them."""

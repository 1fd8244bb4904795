"""Teams of ranks, meshes, and the small exchanges between their hosts."""

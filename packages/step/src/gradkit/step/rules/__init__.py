"""Rules update weights. Nothing outside this folder asks which one it has."""

"""The built-in stages. Running any stage is the engine's job."""

"""State dicts, joining their shards, the one loader, and torch's route to a checkpoint."""

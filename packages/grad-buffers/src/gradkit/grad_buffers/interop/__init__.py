"""Working beside DDP and pipeline schedules."""

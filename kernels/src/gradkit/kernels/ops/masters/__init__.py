"""Between a 16-bit weight with its master, and the fp32 value that the two stand for."""

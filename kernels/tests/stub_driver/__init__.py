"""A CUDA driver that runs nothing, under Triton's real compiler and launcher."""

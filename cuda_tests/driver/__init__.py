"""What Triton's real compiler and launcher ask of the stand-in for NVIDIA's driver."""

"""What every operation does before its kernel runs: check the tensors, and sort them into launches."""

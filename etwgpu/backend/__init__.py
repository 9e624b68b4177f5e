"""What ExecuTorch calls to turn a partition into a delegate's blob."""

"""PyTorch's own ops."""

"""Ops that only ExecuTorch's other exporters write."""

"""Quantization at export."""

"""The only place that knows a WebGPU implementation."""

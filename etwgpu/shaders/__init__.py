"""WGSL for each primitive: the language in `wgsl`, and the generators in `kernels`."""

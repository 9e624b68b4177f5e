"""The third level: one plan on a device. `etwgpu.js` is its twin in a browser."""

"""The language: functions, modules, and tensors in memory. It knows no primitive."""

"""The backend of `torch.compile`. docs/compile.md says how it behaves."""

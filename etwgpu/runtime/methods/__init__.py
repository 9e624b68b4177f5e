"""The first level: a file's methods, their arguments and their control flow."""

"""Other projects' test suites, run from their installed packages. Each module is a command."""

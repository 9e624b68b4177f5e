"""Which ops of an exported program go to the delegate."""

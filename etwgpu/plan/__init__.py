"""The contract between the compiler and the players: plain data, made for a `Target`."""

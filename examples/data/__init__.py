"""The data of the examples, and the programs that write it."""

"""The command line. Each command parses its call, has the API carry it out, and prints the result."""

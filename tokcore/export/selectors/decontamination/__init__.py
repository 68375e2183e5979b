"""--decontaminate: drops the documents that hold an item of a benchmark. docs/mixing.md has the rules."""

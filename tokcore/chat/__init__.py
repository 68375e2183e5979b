"""Records for fine-tuning: conversations, completions and targets, and their ids and loss masks."""

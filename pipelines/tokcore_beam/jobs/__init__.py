"""One lifecycle for every command, and each command's job: what it checks, and which stages it plans."""

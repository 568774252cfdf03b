"""PReLU."""

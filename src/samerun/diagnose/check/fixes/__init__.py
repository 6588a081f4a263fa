"""Edit a copy of the user's source so that a cause goes away, and try whether it does."""

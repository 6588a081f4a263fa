"""The user's files: what a rerun changes is journalled first, and put back afterwards."""

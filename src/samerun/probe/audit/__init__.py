"""`audit` inside the user's process: what all checks share, and the checks."""

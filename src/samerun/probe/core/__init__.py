"""What all commands share: the step tracker, its events, and the ways to the script's models and variables."""

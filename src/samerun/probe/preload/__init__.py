"""Import the libraries of a script once, and start experiments as forks of that process."""

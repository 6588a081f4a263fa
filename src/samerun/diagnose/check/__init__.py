"""`samerun check`: whether a command repeats, and the search for the causes if it does not."""

"""`samerun watch`: find the op that made the value which ruined a run."""

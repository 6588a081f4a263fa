"""`samerun audit`: one run, and the silent mistakes in it."""

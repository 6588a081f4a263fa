"""`samerun align`: find where a port first departs from its reference."""

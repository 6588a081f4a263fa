"""Diagnoses as terminal text, JSON and HTML."""

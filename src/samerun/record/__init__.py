"""Plain data and its file formats: all that the probe and the diagnosis share."""

FORMAT = 2
"""The version of a run's folder and of every file in it. Format 1 lacks the files of results."""

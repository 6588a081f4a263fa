"""Compare two runs of one model sample by sample, however the batch is split, and two runs that only infer."""

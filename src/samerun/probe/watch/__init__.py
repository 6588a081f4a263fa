"""The probe's part of `watch`: screen the real training, and in a rerun follow each non-finite value."""

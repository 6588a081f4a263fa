"""The probe's part of `check` and `run`: fingerprint each step, and trace one step's ops or variables."""

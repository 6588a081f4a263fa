"""Record a run for a comparison by sample. It sees the calls of whole models and the updates, and no op between."""

"""What the processes of `align` hand each other. Only `measures` outlives the diagnosis."""

"""Import the libraries of a script once, and start experiments as forks of that process.

Each hash seed needs a preloader of its own. An experiment starts as a fresh process instead in these cases:

- The script's opening imports no framework.
- An import changes a file that is no cache, imports the user's code, or keeps a thread, a child process, a descriptor
  or shared memory. Starting CUDA keeps shared memory.
- The experiment's plan would have given the imports other random values, or its edit changes the opening.
- An earlier fork has failed, or has set a variable that torch's compiler had already read.

The runs that decide the verdict are never forks. `diagnose/lab/preloading.py` starts and ends the preloaders.
"""

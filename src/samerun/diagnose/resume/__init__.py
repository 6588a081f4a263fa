"""`samerun check --resume-with`: tell whether a resumed run goes on as the unbroken one, and what it loses if not.

1. An unbroken run shows after which steps the script saves. A second run is killed in the step after such a save, so
   that a checkpoint of several files is complete. The resume command then starts from that run's files.
2. If the resumed run differs, another unbroken run shows that the script repeats, and captures its state as that step's
   batch enters the model. Whatever differs in the resumed run at the same moment is lost state.
3. `search` restores all lost state, and leaves out one piece at a time. A knock-on effect is no finding: `lost_state`
   counts a learning rate with its scheduler, for example.
4. To place the fix, the probe reads each lost piece after every statement between the checkpoint and the next step.
   The last change that only the unbroken run makes is where to save. The last change that only the resumed run makes is
   where to restore. `fixes` then runs the script with those statements added.
"""

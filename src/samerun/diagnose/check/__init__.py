"""`samerun check`: whether a command repeats, and the search for the causes if it does not.

1. `diagnosis` runs the command as the user would. The second run sees the files of the first.
2. If the runs differ, `search` runs a baseline with every source of variation pinned, and then unpins ("releases")
   suspects in groups. A single cause takes five runs: the two that differed, the baseline, one with the cause unpinned,
   and one with all other suspects unpinned.
3. If runs differ even when pinned, `races` traces the step and adds further pins. It tries the ops that vary and the
   order of workers first, and last the process id, libraries' clocks, the C heap and all kernels at once.
4. `locate` finds the user's line, and `fixes` tries an edit there.

The module of each source, in `samerun.causes`, says what pinning and unpinning it mean.
"""

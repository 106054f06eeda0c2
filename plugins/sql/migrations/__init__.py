"""The storage formats, each a list of steps from the one before. `migrator` takes the steps.

A new store is made by running them all. A released format is frozen, so its file imports nothing
that may change. `steps` says how a step is written.
"""

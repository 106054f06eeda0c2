"""Runs an actor's code against its journal. No event loop, clock, store or global state."""

"""Runs the engine against a store, on the host's event loop."""

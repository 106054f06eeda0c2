"""Actors in words, for the command line, the inspector and the test kit."""

"""Envelopes, positions, the signal rule and what is unread. No I/O."""

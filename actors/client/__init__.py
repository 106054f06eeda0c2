"""The async client: spawning, sending, waiting, reading and removing."""

"""Entities: actors that are written as a class and created by their first message."""

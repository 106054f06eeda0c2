"""Schedules: a built-in actor that spawns another at each tick of a cron expression."""

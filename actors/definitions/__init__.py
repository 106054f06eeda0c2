"""Actors, activities and entities as `App` registers them."""

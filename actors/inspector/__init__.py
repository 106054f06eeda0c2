"""An operator's console for a store: `serve` runs it alone, and `create_app` mounts in any app."""

from perdure.inspector.server import create_app, serve

__all__ = ["create_app", "serve"]

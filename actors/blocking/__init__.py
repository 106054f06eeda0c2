"""The blocking client. Each call runs the async client's own code on that client's event loop."""

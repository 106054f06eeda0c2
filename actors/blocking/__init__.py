"""The blocking twin of the client. Each call runs the async client's own code on its event loop."""

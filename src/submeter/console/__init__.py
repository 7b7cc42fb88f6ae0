"""The web console: pages that call the same API as any other client."""

"""Load tests of any OpenAI-compatible server. It imports only `core`."""

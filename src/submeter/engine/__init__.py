"""The built-in inference engine. It runs in worker processes and knows nothing of tenants or SQL."""

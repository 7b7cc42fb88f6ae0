"""Work that outlives one request: batches, and PROMPT queries."""

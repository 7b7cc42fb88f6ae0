"""Generated requests and PROMPT queries, none of which may get a 500 or hang. It is no part of CI: run `make fuzz`."""

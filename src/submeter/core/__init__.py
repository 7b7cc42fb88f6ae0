"""The nouns, the records of a generation, errors, and the few helpers that several layers need."""

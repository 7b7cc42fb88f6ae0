"""One request, from its key to its ledger entry."""

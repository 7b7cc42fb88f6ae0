"""Embedding models: an encoder, then pooling of each text's hidden states."""

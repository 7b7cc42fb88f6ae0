"""Model families: their configuration, checkpoint tensors and layer sequence, shared by all runners."""

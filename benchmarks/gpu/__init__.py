"""The GPU benchmark. It needs only the worker's packages and no network, so it runs on a stock CUDA image."""

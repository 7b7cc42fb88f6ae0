"""The directory that holds the compiled kernels and the prepared weights."""

from pathlib import Path

from submeter.engine.cache_directory import open_versioned_directory


def configure_kernel_cache(cache_dir: str) -> Path:
    """Sets Numba's cache directory and returns it. Call it before a kernel is imported."""
    import numba

    # Numba detects a change only to a kernel's own file, so each version of the sources gets its own directory.
    directory = open_versioned_directory(cache_dir, "cpu", Path(__file__).parent.glob("*.py"))
    numba.config.CACHE_DIR = str(directory)
    return directory

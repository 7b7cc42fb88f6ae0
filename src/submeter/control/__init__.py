"""What should exist and run, and the work of making it so."""

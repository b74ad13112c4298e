"""Compiled loops. They take flat arrays and structs, release the GIL, and never call Python."""

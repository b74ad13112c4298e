"""Compiled loops. They take flat arrays and structs, and never call Python."""

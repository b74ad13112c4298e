"""Checks on what callers pass. Each error names the row and the value."""

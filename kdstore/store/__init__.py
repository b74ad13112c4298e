"""The public handles."""

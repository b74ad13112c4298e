"""Other libraries, each at its fastest settings, behind the shape that the timing loop calls."""

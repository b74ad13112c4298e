"""`python -m kdstore`."""

from kdstore.cli import main

main(prog_name="kdstore")

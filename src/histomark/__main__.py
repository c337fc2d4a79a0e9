"""Lets `python -m histomark` and torchrun start the command line."""

from histomark.cli import program

if __name__ == "__main__":
    program()

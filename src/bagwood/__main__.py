"""`python -m bagwood` runs the command."""

from bagwood.cli.app import run

if __name__ == "__main__":
    run()

"""`python -m hal_engine` is the `hal` command."""

from hal_engine.cli import main

if __name__ == "__main__":
    main()

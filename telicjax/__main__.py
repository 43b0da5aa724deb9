"""`python -m telicjax` is the `telicjax` command."""

from telicjax.cli import main

if __name__ == "__main__":
    main()

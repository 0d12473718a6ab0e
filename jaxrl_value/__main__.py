"""`python -m jaxrl_value` is the `jaxrl-value` command."""

from jaxrl_value.cli.main import main

if __name__ == "__main__":
    main()

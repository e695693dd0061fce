"""`python -m zsr_dask` is the `zsr` command."""

from zsr_dask.cli import main

if __name__ == "__main__":
    main()

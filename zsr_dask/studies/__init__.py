"""The experiments of the paper that introduced DSIL."""

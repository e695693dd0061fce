"""The `zsr` command."""

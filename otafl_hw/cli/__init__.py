"""The `otafl` command."""

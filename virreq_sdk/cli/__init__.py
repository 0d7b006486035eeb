"""The `virreq` command."""

"""Looking after the store: its status, backups and verification."""

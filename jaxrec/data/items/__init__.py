"""The item table, and its encoding as feature arrays."""

"""`pad index`: a manifest from directory names and list files."""

"""The manifest, and the table reader that it is built on."""

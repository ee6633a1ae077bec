"""Reading and writing the stored formats, as plain values. docs/formats.md specifies them."""

"""Work that needs no model: tuning from a file, and testing candidates."""

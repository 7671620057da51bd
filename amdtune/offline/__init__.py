"""Work that needs no model: tuning from a file, TunableOp's formats, and the HTML page."""

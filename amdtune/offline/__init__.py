"""Work apart from a program's own runs: tuning from a file, comparing, TunableOp's formats, and the HTML page."""

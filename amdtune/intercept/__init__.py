"""Running a choice: the two modes, and the table of exact calls that they share."""

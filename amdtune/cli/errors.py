class UsageError(Exception):
    """Something that the user can put right. It is printed in one line, with no traceback."""

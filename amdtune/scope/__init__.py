"""What the user holds: the keywords of a policy, the context manager, decorators and reports."""

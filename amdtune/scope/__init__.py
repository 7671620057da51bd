"""Policies, the context manager, the decorator and reports."""

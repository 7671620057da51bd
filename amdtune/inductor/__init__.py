"""Inductor with our winners inside. Importing this defines an operator, so only those who compile import it."""

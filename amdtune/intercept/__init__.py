"""The two modes, and the lookup that they share."""

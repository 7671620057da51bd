"""The self-test: a backend's candidates race untimed on every op's cases, in a worker that they may crash."""

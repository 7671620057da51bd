"""Testing a backend in a child process, and remembering what may join a race on this machine."""

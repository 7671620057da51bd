"""Other programs' ways into amdtune."""

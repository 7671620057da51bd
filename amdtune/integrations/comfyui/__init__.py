"""Nodes for ComfyUI. Its modules are imported only when they are needed, and exist only in its own process."""

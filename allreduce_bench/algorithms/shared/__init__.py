"""What several algorithms share, and the longer parts of one."""

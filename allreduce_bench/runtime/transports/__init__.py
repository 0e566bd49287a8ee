"""The ways in which ranks reach each other: send, receive, wait and abort."""

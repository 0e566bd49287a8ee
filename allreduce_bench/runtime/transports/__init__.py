"""The transports through which ranks reach each other. Each can send, receive, wait and abort."""

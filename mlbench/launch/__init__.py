"""How a worker starts: the fork server, another Python, a revision, ranks."""

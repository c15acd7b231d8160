"""The server's side of each connection, and who may have one."""

"""The control socket, its client, and the messages between processes."""

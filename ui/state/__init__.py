"""What the user chose, as one immutable value, and what the server keeps between reruns."""

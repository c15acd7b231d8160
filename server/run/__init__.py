"""One run on the server: what it is built from, the threads that compute for it, and what they save."""

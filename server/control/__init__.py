"""Who is in, who holds what, and when a round closes. Events go in and actions come out."""

"""Who is in the run, and what each has of the view."""

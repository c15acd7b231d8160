"""Pull, compute, push."""

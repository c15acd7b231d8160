"""How the pushes of one round become one vector."""

"""What the server and the workers both do with the model's flat vector."""

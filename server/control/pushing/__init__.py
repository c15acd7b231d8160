"""From pushes to closed rounds."""

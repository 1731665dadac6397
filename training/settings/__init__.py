"""A run's settings: their schema, the command line and YAML files that give them, and their changes."""

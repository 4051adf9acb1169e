"""A module for each group of routes. Each has `add_routes(app)`."""

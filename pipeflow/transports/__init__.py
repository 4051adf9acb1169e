"""Where a call's audio comes from and goes to: the base classes, and a module for each kind."""

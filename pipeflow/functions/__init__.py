"""Python functions as tools: their schemas, and the checking of their arguments."""

"""The HTTP front end, and everything that is text."""

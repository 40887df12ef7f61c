"""Turns nodes into text: expressions, names, statements and their branches."""

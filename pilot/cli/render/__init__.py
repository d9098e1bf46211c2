"""Turns the server's answers into text, tables, screens and HTML."""

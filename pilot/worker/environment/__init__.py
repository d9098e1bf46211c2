"""The variables and host files that a task sees."""

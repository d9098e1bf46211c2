"""The Python client. Its public names are those that `pilot` exports."""

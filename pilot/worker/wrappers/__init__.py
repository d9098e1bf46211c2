"""What a task runs in place of srun, scancel and their like, and what runs before each rank.

These start once per command or rank, so they import only the standard library and each other.
Workers of earlier releases run them too, so the variables that they read keep their formats.
"""

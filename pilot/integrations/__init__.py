"""A module per workflow engine, over the public client or command only.

Each imports its engine. `plugins/` holds the packages that engines look for by name, which the
wheel installs at the top level.
"""

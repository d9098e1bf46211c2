"""The objects in the server's memory: jobs, tasks, classes, workers and runs."""

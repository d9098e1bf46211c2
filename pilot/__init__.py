"""pq: a pilot-job meta-scheduler."""

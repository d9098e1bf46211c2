"""One run on this node, alone or as part of a multi-node task."""

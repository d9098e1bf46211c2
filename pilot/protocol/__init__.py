"""What crosses between processes, and how they find and trust each other. Private."""

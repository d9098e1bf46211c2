"""What this node offers: its CPUs, GPUs, memory, ports and temporary folder."""

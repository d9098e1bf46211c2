"""What runs really use: samples of their CPU time, memory and GPUs."""

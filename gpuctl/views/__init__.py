"""What gpuctl prints for people."""

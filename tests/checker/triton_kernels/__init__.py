"""Right backwards in Triton, one for each way to share out the work. Each is named `Layer`."""

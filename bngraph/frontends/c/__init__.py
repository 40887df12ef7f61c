"""Plain C loops over flat arrays: parsed, lifted like a kernel, and compiled to be run."""

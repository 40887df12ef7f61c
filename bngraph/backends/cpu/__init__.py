"""Compiles a schedule's groups to vector code with LLVM, and runs them on the host's threads."""

"""The back ends: NumPy, and generated CUDA on a card or on the emulator."""

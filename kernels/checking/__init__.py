"""Checking kernels: against their twins as they run, and in their machine code without a card."""

"""Mosaic GPU kernels for Hopper. Imported only where they run."""

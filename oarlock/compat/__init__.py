"""This package holds the adapters that let programs written for PyTorch or Paddle use oarlock."""

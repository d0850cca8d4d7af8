"""Code that knows nothing about video or models."""

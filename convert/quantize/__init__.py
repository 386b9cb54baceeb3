"""Rounds a 16-bit model to fewer bits."""

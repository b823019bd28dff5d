"""Asking a trained model: losses and samples."""

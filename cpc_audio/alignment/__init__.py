"""Forced alignment: phone labels from audio and its transcript."""

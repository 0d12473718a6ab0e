"""The replay ring, and the ways to draw from it."""

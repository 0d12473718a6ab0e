"""Searching for settings: spaces, proposals, successive halving, and the winner."""

"""Torsos, heads, and the policies that are made of them."""

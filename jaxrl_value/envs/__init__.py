"""Environments behind one interface, which keeps termination, truncation and the true successor apart."""

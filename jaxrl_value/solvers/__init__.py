"""Exact solutions of finite models, each with a bound on its error."""

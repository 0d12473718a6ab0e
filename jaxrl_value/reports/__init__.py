"""Tables, statistics, figures and films."""

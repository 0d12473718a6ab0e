"""Pure parts that know nothing of agents or environments. Each can be imported and used alone."""

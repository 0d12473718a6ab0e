"""All that exists only to suit XLA or a device, each beside its plain form."""

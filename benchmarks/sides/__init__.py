"""One worker program per side. Each runs in its own process, and a peer in its own virtualenv."""

"""Run folders: their ledger, results and checkpoints."""

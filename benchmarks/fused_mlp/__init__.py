"""An MLP whose forward and backward passes are one GPU kernel each, and the command that checks and times it."""

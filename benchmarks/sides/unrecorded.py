"""Our DQN with no run folder, progress bar or evaluation: what their overhead is measured against."""

from benchmarks.sides import library
from benchmarks.worker import Settings, serve

if __name__ == "__main__":
    serve(library.PACKAGES, dqn=lambda s: library.dqn(Settings(**vars(s) | {"record": False})))

"""From a resolved config to a trained model. Read `job.py`, then `trainer.py`, then `engine.py`."""

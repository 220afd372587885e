"""`kilnlm clean`: from a pile of files to a corpus. Start at `pipeline.py`."""

"""One offline page for a run, or for several, from their files alone."""

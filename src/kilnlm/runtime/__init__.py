"""What every other package builds on: errors, atomic files, the console, devices and ranks."""

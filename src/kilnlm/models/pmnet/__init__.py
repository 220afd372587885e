"""PMNet, the Phasor Memory Network (Goo, Yun and Jung, arXiv 2605.13370)."""

"""What judges or changes the text of one document."""

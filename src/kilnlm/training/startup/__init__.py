"""What happens once, between building the model and step 1."""
